//! What the operator must notice and repair.
