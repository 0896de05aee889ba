//! Delegates authorization to the hub with SubjectAccessReviews.

pub mod secrets;

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{NonResourceAttributes, ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use multicluster::rest::{ApiType, RestClient, parse_response};
use parking_lot::Mutex;
use serde::Serialize;
use std::{collections::HashMap, time::Duration};
use tokio::time::Instant;

const CACHE_TTL: Duration = Duration::from_secs(10);
const MAX_CACHE_ENTRIES: usize = 1024;

/// Caches allow decisions for [`CACHE_TTL`]. This delays no revocation, because the hub authorizes each request itself
/// before it forwards it.
#[derive(Default)]
pub struct Authorizer(Mutex<HashMap<String, Instant>>);

impl Authorizer {
    pub async fn authorize(&self, hub: &RestClient, user: &UserInfo, action: Action) -> kube::Result<bool> {
        let cache_key = serde_json::to_string(&(user, &action)).map_err(kube::Error::SerdeError)?;
        if self.0.lock().get(&cache_key).is_some_and(|cached_at| cached_at.elapsed() < CACHE_TTL) {
            return Ok(true);
        }
        let is_allowed = is_allowed(hub, user, action).await?;
        let mut cache = self.0.lock();
        if cache.len() >= MAX_CACHE_ENTRIES {
            cache.clear();
        }
        if is_allowed {
            cache.insert(cache_key, Instant::now());
        }
        Ok(is_allowed)
    }
}

#[derive(Serialize)]
pub enum Action {
    OnResource(Box<ResourceAttributes>),
    GetPath(String),
}

pub async fn is_allowed(hub: &RestClient, user: &UserInfo, action: Action) -> kube::Result<bool> {
    let UserInfo { username, uid, groups, extra } = user.clone();
    let mut spec = SubjectAccessReviewSpec { user: username, uid, groups, extra, ..Default::default() };
    match action {
        Action::OnResource(attributes) => spec.resource_attributes = Some(*attributes),
        Action::GetPath(path) => {
            spec.non_resource_attributes = Some(NonResourceAttributes { path: Some(path), verb: Some("get".into()) })
        }
    }
    let review = SubjectAccessReview { spec, ..Default::default() };
    let response: SubjectAccessReview =
        parse_response(&hub.create(&ApiType::of::<SubjectAccessReview>().collection_path(""), &review).await?)?;
    Ok(response.status.is_some_and(|status| status.allowed))
}
