//! The object stores that a Repository can name.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::scalar::ObjectName;

#[derive(Clone, Copy)]
pub enum Cloud<'a> {
    S3(&'a S3),
    Gcs(&'a Gcs),
    Azure(&'a Azure),
    Oss(&'a Oss),
}

impl<'a> Cloud<'a> {
    pub fn access(self) -> &'a Access {
        match self {
            Cloud::S3(S3 { access, .. })
            | Cloud::Gcs(Gcs { access, .. })
            | Cloud::Azure(Azure { access, .. })
            | Cloud::Oss(Oss { access, .. }) => access,
        }
    }
}

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 255, "x-kubernetes-validations" = [{
    "rule": "self.matches('^[A-Za-z0-9][A-Za-z0-9._-]*$')",
    "message": "must be the name alone, with no scheme and no slash: put a path in prefix",
}]))]
pub struct BucketName(pub String);

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 64, "x-kubernetes-validations" = [{
    "rule": "self.matches('^[A-Za-z0-9_-]+$')",
    "message": "must be a region's name, such as eu-west-1",
}]))]
pub struct RegionName(pub String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3 {
    /// The bucket's name. It must exist.
    #[schemars(with = "BucketName")]
    pub bucket: String,
    /// The bucket's region. Default: that of the Secret's key `config`, or else us-east-1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<RegionName>")]
    pub region: Option<String>,
    /// Put the bucket in the path of a request. If false, it goes in front of the host's name.
    #[serde(default = "crate::scalar::yes")]
    pub path_style: bool,
    /// Ask the store to encrypt each object, as a bucket's policy may demand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_side_encryption: Option<ServerSideEncryption>,
    /// Send a checksum with each object, as a bucket with Object Lock demands. Default: only to Amazon's own hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksums: Option<bool>,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.algorithm != 'AES256' || !has(self.kmsKeyID)",
    "message": "AES256 uses the store's own keys: remove kmsKeyID, or set algorithm to aws:kms",
}]))]
pub struct ServerSideEncryption {
    /// The value of the header x-amz-server-side-encryption.
    #[schemars(extend("enum" = ["AES256", "aws:kms", "aws:kms:dsse"]))]
    pub algorithm: String,
    /// The ID, alias or ARN of the KMS key. Default: the account's key for S3.
    #[serde(rename = "kmsKeyID", default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 2048), pattern("^[!-~]+$"))]
    pub kms_key_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gcs {
    /// The bucket's name. It must exist.
    #[schemars(with = "BucketName")]
    pub bucket: String,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Azure {
    /// The storage account's name. Default: the Secret's AZURE_STORAGE_ACCOUNT.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BucketName>")]
    pub account: Option<String>,
    /// The container's name. It must exist.
    #[schemars(with = "BucketName")]
    pub container: String,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Oss {
    /// The bucket's name. It must exist.
    #[schemars(with = "BucketName")]
    pub bucket: String,
    /// The bucket's region, such as cn-hangzhou.
    #[schemars(with = "RegionName")]
    pub region: String,
    #[serde(flatten)]
    pub access: Access,
}

// What every store has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Access {
    /// A folder in it. Default: its top.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub prefix: Option<String>,
    /// The store's address, if it is not the cloud's public one. Without a scheme, https is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = [{
        "rule": "!self.contains('@') && !self.contains('?')",
        "message": "must be the address alone, with no login and no query: put the keys in the Secret",
    }]))]
    pub endpoint: Option<String>,
    /// An HTTP proxy through which to reach it, such as http://proxy.example.com:3128.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^https?://[^@?/]+/?$')",
        "message": "must be http:// or https:// and a host, with no login: put that in the Secret as PROXY_USERNAME and PROXY_PASSWORD",
    }]))]
    pub proxy: Option<String>,
    /// A private certificate authority to trust, beside the public ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<Authority>,
    /// Who to sign in as.
    pub credentials: Credentials,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Authority {
    /// A Secret whose key `ca.crt` holds one or more certificates as PEM.
    #[schemars(with = "ObjectName")]
    pub secret: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.secret) != self.workloadIdentity",
    "message": "say who signs in: either name a secret, or set workloadIdentity to true",
}]))]
pub struct Credentials {
    /// A Secret. Its keys are, for s3: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For gcs:
    /// credentials.json. For azure: AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN. For oss:
    /// OSS_ACCESS_KEY_ID and OSS_ACCESS_KEY_SECRET. The keys that etcd-operator reads will do too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub secret: Option<String>,
    /// Each database signs in as its own ServiceAccount, which has the database's name.
    #[serde(default)]
    pub workload_identity: bool,
}
