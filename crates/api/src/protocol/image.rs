//! The images that a database runs, or has refused.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An image, and the build that its tag stood for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Build {
    /// The image as the spec names it.
    pub requested: String,
    /// The same by its digest, where the node knew one.
    pub resolved: String,
}

/// An image that sorts text in another order than the indexes have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusedImage {
    /// The image as the spec names it.
    pub requested: String,
    /// The databases of those indexes.
    pub databases: String,
}
