//! The ID and HMAC key with which a hub annotates its member objects.

use ring::hmac;

pub struct HubIdentity {
    /// A member object is managed by this hub if its hub ID annotation has this value.
    pub id: String,
    hash_key: hmac::Key,
}

impl HubIdentity {
    pub fn new(id: String, hash_key: &[u8]) -> Self {
        Self { id, hash_key: hmac::Key::new(hmac::HMAC_SHA256, hash_key) }
    }

    /// Returns a truncated HMAC of `content`. It may be published for a Secret, because testing a guess against it
    /// requires the key.
    pub fn compute_hash(&self, content: &str) -> String {
        hex::encode(&hmac::sign(&self.hash_key, content.as_bytes()).as_ref()[..12])
    }
}
