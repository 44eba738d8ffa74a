//! What only MySQL can show.
