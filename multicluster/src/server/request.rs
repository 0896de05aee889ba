//! Parses an HTTP request as kube-apiserver does.

use super::{MAX_OBJECT_BYTES, response::StatusError};
use axum::body::{Body, Bytes};
use http::{Method, StatusCode, header, request::Parts};
use k8s_openapi::api::{authentication::v1::UserInfo, authorization::v1::ResourceAttributes};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use std::time::Duration;
use tokio::time::timeout;

const BODY_READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_WATCH_DURATION: Duration = Duration::from_hours(1);

/// An API request with its authenticated user.
pub struct ApiRequest {
    /// The authenticated user.
    pub user: UserInfo,
    /// The method, URI and headers.
    pub head: Parts,
    /// The body. The mutex only makes the request `Sync`.
    pub body: Mutex<Body>,
    /// The percent-encoded path segments, without those removed by [`Self::skip_segments`].
    pub path: Vec<String>,
    query: Vec<(String, String)>,
}

/// The resource that a request path addresses. Components that the path lacks are empty.
#[derive(Debug, Default, PartialEq)]
pub struct RequestInfo {
    /// The API group.
    pub group: String,
    /// The API version, without the group.
    pub version: String,
    /// The namespace.
    pub namespace: String,
    /// The plural resource name.
    pub resource: String,
    /// The object's name.
    pub name: String,
    /// The subresource, such as `status`.
    pub subresource: String,
}

/// Percent-decodes a path segment.
pub fn decode_segment(segment: &str) -> String {
    percent_decode_str(segment).decode_utf8_lossy().into_owned()
}

/// Returns true if `segment` can resolve to `..` after any number of proxies have percent-decoded it.
fn is_path_traversal(segment: &str) -> bool {
    let decoded = decode_segment(segment);
    decoded.split(['/', '\\', ';']).any(|part| part == "..")
        || (decoded != segment && (segment.len() > 4096 || is_path_traversal(&decoded)))
}

impl RequestInfo {
    /// Parses the segments `path`. Returns `None` for a non-resource path.
    pub fn from_path(path: &[String]) -> Option<Self> {
        let decoded: Vec<_> = path.iter().map(|segment| decode_segment(segment)).collect();
        let segments: Vec<_> = decoded.iter().map(String::as_str).collect();
        let (group, version, rest) = match &segments[..] {
            ["api", version, rest @ ..] => ("", *version, rest),
            ["apis", group, version, rest @ ..] => (*group, *version, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !matches!(rest, [] | [""] | ["status" | "finalize"]) => {
                (*namespace, rest)
            }
            _ => ("", rest),
        };
        let [resource, name, subresource] =
            [0, 1, 2].map(|index| rest.get(index).copied().unwrap_or_default().to_owned());
        let info = Self {
            group: group.into(),
            version: version.into(),
            namespace: namespace.into(),
            resource,
            name,
            subresource,
        };
        if info.resource.is_empty() { None } else { Some(info) }
    }

    /// Returns the `apiVersion`, such as `apps/v1`.
    pub fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version).trim_start_matches('/').into()
    }

    /// Returns the 404 error for this object.
    pub fn not_found_error(&self) -> StatusError {
        StatusError(StatusCode::NOT_FOUND, format!("{} {:?} not found", self.resource, self.name))
    }
}

impl ApiRequest {
    /// Parses a request. Fails with 400 if the path contains a traversal.
    pub fn new(user: UserInfo, head: Parts, body: Body) -> Result<Self, StatusError> {
        let path: Vec<_> = head.uri.path().split('/').skip(1).map(str::to_owned).collect();
        // A member's URL may have a path prefix, and a traversal could reach another cluster under the same host.
        if path.iter().any(|segment| is_path_traversal(segment)) {
            return Err(StatusError::bad_request("a path may not have .. in it"));
        }
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        Ok(Self { user, head, body: Mutex::new(body), path, query })
    }

    /// Removes the first `count` path segments.
    pub fn skip_segments(mut self, count: usize) -> Self {
        self.path.drain(..count.min(self.path.len()));
        self
    }

    /// Returns the query parameter `name`, or an empty string.
    pub fn get_parameter(&self, name: &str) -> &str {
        self.query.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }

    /// Returns true if the query parameter `name` is present and is neither `0` nor `false`.
    pub fn has_flag(&self, name: &str) -> bool {
        self.query
            .iter()
            .find(|(key, _)| key == name)
            .is_some_and(|(_, value)| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    /// Returns the remaining path with the original query string.
    pub fn uri(&self) -> String {
        let query = self.head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        format!("/{}{query}", self.path.join("/"))
    }

    /// Like [`Self::uri`], with the query parameters in `changes` replaced. An empty value removes the parameter.
    pub fn build_uri_with(&self, changes: &[(&str, &str)]) -> String {
        let unchanged = self.query.iter().filter(|(key, _)| changes.iter().all(|(changed, _)| changed != key));
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(unchanged).extend_pairs(changes.iter().filter(|(_, value)| !value.is_empty()));
        format!("/{}?{}", self.path.join("/"), query.finish())
    }

    /// Returns the RBAC verb, or an empty string if the method has none.
    pub fn get_verb(&self, info: &RequestInfo) -> &'static str {
        match (&self.head.method, info.name.is_empty()) {
            (&Method::GET | &Method::HEAD, true) if self.has_flag("watch") => "watch",
            (&Method::GET | &Method::HEAD, true) => "list",
            (&Method::GET | &Method::HEAD, false) => "get",
            (&Method::POST, _) => "create",
            (&Method::PUT, _) => "update",
            (&Method::PATCH, _) => "patch",
            (&Method::DELETE, true) => "deletecollection",
            (&Method::DELETE, false) => "delete",
            _ => "",
        }
    }

    /// Returns the attributes for a SubjectAccessReview of this request.
    pub fn to_resource_attributes(&self, info: &RequestInfo) -> ResourceAttributes {
        let verb = self.get_verb(info);
        let non_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        // RBAC authorizes a list or watch that selects one `metadata.name` by the rules for that name.
        let selected_name = self
            .get_parameter("fieldSelector")
            .split(',')
            .find_map(|requirement| requirement.strip_prefix("metadata.name="));
        ResourceAttributes {
            verb: Some(verb.into()),
            group: non_empty(&info.group),
            version: non_empty(&info.version),
            namespace: non_empty(&info.namespace),
            resource: non_empty(&info.resource),
            subresource: non_empty(&info.subresource),
            name: non_empty(&info.name)
                .or(selected_name.filter(|_| matches!(verb, "list" | "watch")).and_then(non_empty)),
            ..ResourceAttributes::default()
        }
    }

    /// Returns the JSON media types of the `Accept` headers, followed by `application/json`, separated by commas.
    pub fn get_accepted_json_types(&self) -> String {
        let accept_headers = self.head.headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        let json = accept_headers
            .flat_map(|list| list.split(','))
            .map(str::trim)
            .filter(|media| media.starts_with("application/json"));
        json.chain(["application/json"]).collect::<Vec<_>>().join(",")
    }

    /// Returns the `timeoutSeconds` parameter, which defaults to and is capped at one hour.
    pub fn get_watch_timeout(&self) -> Duration {
        let requested_seconds = self.get_parameter("timeoutSeconds").parse().ok().filter(|seconds| *seconds > 0);
        requested_seconds.map_or(MAX_WATCH_DURATION, Duration::from_secs).min(MAX_WATCH_DURATION)
    }

    /// Consumes the body. Fails with 413 if it exceeds [`MAX_OBJECT_BYTES`] or cannot be read within 30 s.
    pub async fn read_body(&mut self) -> Result<Bytes, StatusError> {
        let body =
            timeout(BODY_READ_TIMEOUT, axum::body::to_bytes(std::mem::take(self.body.get_mut()), MAX_OBJECT_BYTES))
                .await;
        self.head.headers.remove(header::CONTENT_LENGTH);
        let build_error = || {
            StatusError(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a request is limited to {MAX_OBJECT_BYTES} bytes and 30 s"),
            )
        };
        body.ok().and_then(Result::ok).ok_or_else(build_error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_request(method: &str, uri: &str) -> Result<ApiRequest, StatusError> {
        let (head, ()) = http::Request::builder().method(method).uri(uri).body(()).unwrap().into_parts();
        ApiRequest::new(UserInfo::default(), head, Body::empty())
    }

    #[test]
    fn path_traversal_is_rejected_in_every_encoding() {
        for path in ["/a/../b", "/a/%2e%2E/b", "/a/..%2fb", "/a/%252e%252e/b", "/a/x%5c..%5cb", "/a/..;/b", "/a/.."] {
            assert!(build_request("GET", path).is_err(), "{path}");
        }
        for path in ["/a/b..c", "/a/.../b", "/a/100%25", "/a/b?c=../d"] {
            assert_eq!(build_request("GET", path).unwrap().uri(), path);
        }
    }

    #[test]
    fn paths_and_methods_are_parsed_like_kube_apiserver() {
        for (method, uri, expected) in [
            ("GET", "/api/v1/namespaces", "list  namespaces  "),
            ("GET", "/api/v1/namespaces/a", "get  namespaces a "),
            ("PUT", "/api/v1/namespaces/a/finalize", "update  namespaces a finalize"),
            ("GET", "/api/v1/namespaces/a/pods?watch=1", "watch a pods  "),
            ("GET", "/api/v1/namespaces/a/pods?watch=false&fieldSelector=metadata.name%3Db", "list a pods b "),
            ("POST", "/apis/g/v/clusters/%2A/proxy/api/v1/pods", "create  clusters * proxy"),
            ("DELETE", "/apis/g/v/clusters?fieldSelector=metadata.name%3Db", "deletecollection  clusters  "),
        ] {
            let request = build_request(method, uri).unwrap();
            let ResourceAttributes { verb, namespace, resource, name, subresource, .. } =
                request.to_resource_attributes(&RequestInfo::from_path(&request.path).unwrap());
            assert_eq!(
                [verb, namespace, resource, name, subresource].map(Option::unwrap_or_default).join(" "),
                expected
            );
        }
        for uri in ["/", "/version", "/api/v1", "/apis/g/v/"] {
            assert_eq!(RequestInfo::from_path(&build_request("GET", uri).unwrap().path), None);
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]
        #[test]
        fn fuzz_paths(
            path in "(/|\\.|\\.\\.|%2[eEfF5]|%5[cC]|%3b|%|2e|25|;|api/v1|apis/g/v|namespaces|a|%[0-9a-f]{2}){0,12}",
            query in "[a=&%2?]{0,6}",
        ) {
            let uri = format!("/{path}?{query}");
            if let Ok(request) = build_request("GET", &uri) {
                proptest::prop_assert_eq!(request.uri(), uri);
                drop(RequestInfo::from_path(&request.path).map(|info| request.to_resource_attributes(&info)));
                // No segment is `..` after any number of proxies have decoded the whole path.
                let decode_again = |form: &String| Some(decode_segment(form)).filter(|next| next != form);
                for form in std::iter::successors(Some(path), decode_again) {
                    proptest::prop_assert!(form.split(['/', '\\', ';']).all(|segment| segment != ".."));
                }
            }
        }
    }
}
