//! The hub's ID and hash key, which are stored in a Secret.

use k8s_openapi::{
    ByteString,
    api::core::v1::{Namespace, Secret},
};
use multicluster::{
    error::format_error,
    rest::{ApiType, RestClient, build_path, parse_response},
};
use regatta_crds::names::SYSTEM_NAMESPACE;
use regatta_propagation::hub_identity::HubIdentity;
use ring::rand::{SecureRandom, SystemRandom};

pub const SECRET_NAME: &str = "regatta-hub-identity";

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("{}", format_error(.0))]
    Hub(#[from] kube::Error),
    #[error("cannot generate hashKey: the operating system's random number generator failed")]
    RandomSource,
}

/// Parses the identity from `secret_json`. Returns `None` if `id` or `hashKey` is missing.
pub fn parse_identity(secret_json: &str) -> serde_json::Result<Option<HubIdentity>> {
    let data = serde_json::from_str::<Secret>(secret_json)?.data.unwrap_or_default();
    Ok(data
        .get("id")
        .zip(data.get("hashKey"))
        .map(|(id, key)| HubIdentity::new(String::from_utf8_lossy(&id.0).trim().into(), &key.0)))
}

/// Reads the identity, and creates the Secret or its missing keys. `id_override` replaces the stored ID.
pub async fn load_or_create_identity(
    hub: &RestClient,
    id_override: Option<&str>,
) -> Result<HubIdentity, IdentityError> {
    let path = build_path::<Secret>(SYSTEM_NAMESPACE, SECRET_NAME);
    let existing: Option<Secret> = hub.get_opt(&path).await?;
    let mut secret = existing.clone().unwrap_or_default();
    secret.metadata.name = Some(SECRET_NAME.into());
    let data = secret.data.get_or_insert_default();

    let existing_id =
        data.get("id").map(|id| String::from_utf8_lossy(&id.0).trim().to_owned()).filter(|id| !id.is_empty());
    let id = match id_override.map(str::to_owned).or(existing_id) {
        Some(id) => id,
        None => parse_response::<Namespace>(&hub.get(&build_path::<Namespace>("", "kube-system")).await?)?
            .metadata
            .uid
            .unwrap_or_default(),
    };
    data.insert("id".into(), ByteString(id.clone().into()));
    let mut random_key = vec![0; 32];
    SystemRandom::new().fill(&mut random_key).map_err(|_| IdentityError::RandomSource)?;
    let identity = HubIdentity::new(id, &data.entry("hashKey".into()).or_insert(ByteString(random_key)).0);

    match existing {
        None => {
            hub.create(&ApiType::of::<Secret>().collection_path(SYSTEM_NAMESPACE), &secret).await?;
        }
        Some(existing) if existing != secret => {
            hub.replace(&path, &secret).await?;
        }
        Some(_) => {}
    }
    Ok(identity)
}
