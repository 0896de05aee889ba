//! Runs the InterpretHealth and InterpretStatus operations on a member object. The cache omits the object's content, so
//! it is read from the member.

use super::reconcile::ObjectReconcile;
use crate::state::{work_status::InterpretedObject, works::VersionedWork};
use multicluster::rest::parse_response;
use regatta_crds::{binding::Health, well_known};
use regatta_informers::metadata::to_object_name;
use regatta_interpreter::Interpreter;
use regatta_propagation::{member_object::MemberObject, status::observed::SyncError};
use serde_json::{Value, value::to_raw_value};
use std::sync::Arc;

async fn apply_interpreter(
    interpreter: &Interpreter<'_>,
    observed: &Value,
    member_object: &mut MemberObject,
) -> Result<(), SyncError> {
    if let Some(status) = interpreter.reflect_status(observed).await? {
        member_object.status = to_raw_value(&status).ok();
    }
    match interpreter.is_healthy(observed).await? {
        Some(true) => {
            member_object.health = Health::Healthy;
            member_object.stall_reason = None;
        }
        Some(false) => member_object.health = Health::Unhealthy,
        None => {}
    }
    Ok(())
}

impl ObjectReconcile<'_> {
    /// Updates the interpreted health and status. Returns false after a transient error, which the caller must retry.
    pub async fn interpret_status(&mut self, work: &VersionedWork) -> bool {
        let registry = self.controller.interpreters.get_registry();
        let resource = &work.binding.spec.resource;
        let interpreter = registry.get_interpreter(&resource.api_version, &resource.kind);
        let get_cached_object = || {
            self.member
                .get_started_cache(work)?
                .get(&to_object_name(self.key))
                .filter(|member_object| member_object.is_managed(work.binding.spec.resource.uid.as_deref()))
        };
        let Some(((template, cached_object), api)) = work
            .get_template()
            .filter(|_| interpreter.interprets_status())
            .and_then(|template| Some(template).zip(get_cached_object()))
            .zip(self.member.find_api(self.key, Some(&resource.api_version)))
        else {
            self.state.interpreted = None;
            return true;
        };
        let get_generation = |member_object: &MemberObject| {
            template.generation - i64::from(!work.is_satisfied_by(&self.member.name, member_object))
        };
        let is_up_to_date = |cached: &InterpretedObject| {
            cached.member_object.resource_version == cached_object.resource_version
                && cached.input_versions == Some((registry.revision, get_generation(&cached_object)))
        };
        if self.state.interpreted.as_deref().is_some_and(is_up_to_date) {
            return true;
        }
        let live = self
            .client
            .get(&self.get_object_path(&api))
            .await
            .and_then(|json| Ok((parse_response::<Value>(&json)?, self.parse_member_object(&json)?)));
        let Ok((mut observed, member_object)) = live else {
            // The previous result is for a status that has changed since.
            self.state.interpreted = None;
            return false;
        };
        let generation = get_generation(&member_object);
        let mut member_object = Arc::unwrap_or_clone(work.apply_default_health(member_object));
        if let Some(metadata) = observed["metadata"].as_object_mut() {
            metadata.remove("managedFields");
        }
        // Scripts written for Karmada read this annotation, which is not stored on member objects.
        if let Some(annotations) = observed.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
            annotations.insert(well_known::TEMPLATE_GENERATION.into(), generation.to_string().into());
        }
        let failure = apply_interpreter(&interpreter, &observed, &mut member_object).await.err();
        let is_final = failure.as_ref().is_none_or(|failure| failure.permanent);
        if let Some(failure) = failure {
            member_object.health = Health::Unknown;
            member_object.stall_reason = Some(failure.message.into());
        }
        self.state.interpreted = Some(Box::new(InterpretedObject {
            member_object: Arc::new(member_object),
            input_versions: is_final.then_some((registry.revision, generation)),
        }));
        is_final
    }
}
