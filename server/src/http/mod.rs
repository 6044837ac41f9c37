//! The HTTP API, which `web/openapi.json` describes, and the web page.

mod api;
mod query;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Extension, Json, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tidemill::service::Service;
use tidemill::{Error, ErrorKind, Identity};

use crate::door::{Door, Guest, too_many_connections};
use crate::limits::{GREETING_TIME_MAX, REQUEST_BYTES_MAX, Rate};

const REQUESTS_A_SECOND_MAX: u32 = 5000;
const BODY_TIME_MAX: Duration = Duration::from_secs(60);

macro_rules! embedded {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../web/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &embedded!(
    "api.js" "app.js" "chart.js" "dom.js" "format.js" "freshness.js" "graph.js" "history.js" "index.html"
    "layout.js" "login.js" "measures.js" "model.js" "models.js" "openapi.json" "overview.js" "poller.js"
    "result.js" "rights.js" "routes.js" "run.js" "schedules.js" "sidebar.js" "sql.js" "style.css" "timeline.js"
    "widgets.js"
);

pub struct Api {
    door: Arc<Door>,
    requests: Rate<(String, Option<tidemill::Viewer>)>,
}

/// An error as the API answers it.
pub struct Refusal(StatusCode, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict | ErrorKind::Discarded => StatusCode::CONFLICT,
            ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Model | ErrorKind::Query | ErrorKind::Cancelled => StatusCode::BAD_REQUEST,
            ErrorKind::Unavailable | ErrorKind::Offline | ErrorKind::Stalled => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

type Answer<T = Response> = Result<T, Refusal>;

#[derive(Clone, Copy)]
struct Peer {
    address: IpAddr,
    is_excess: bool,
}

/// A request of someone who has logged in.
struct Caller {
    identity: Identity,
    service: Service,
}

fn authorization(headers: &axum::http::HeaderMap) -> Option<&str> {
    headers.get(header::AUTHORIZATION)?.to_str().ok()
}

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Answer<Self> {
        let peer = parts.extensions.get::<Peer>().ok_or_else(|| Error::bug("a request has no peer"))?;
        let identity = api.door.authorize(peer.address, authorization(&parts.headers))?;
        let user = identity.payer();
        if !api.requests.allows(&user) {
            return Err(Error::new(
                ErrorKind::Busy,
                format!("a user may make {REQUESTS_A_SECOND_MAX} requests a second"),
            )
            .into());
        }
        api.requests.spend(user);
        Ok(Self { identity, service: api.door.service.clone() })
    }
}

/// Reads a request's body, within its limits.
async fn body_of(request: Request, bytes_max: usize) -> Answer<axum::body::Bytes> {
    let too_large =
        || Refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("this request may be {} KB long", bytes_max >> 10));
    let length =
        request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    if length.is_some_and(|length| length > bytes_max) {
        return Err(too_large());
    }
    let read = tokio::time::timeout(BODY_TIME_MAX, axum::body::to_bytes(request.into_body(), bytes_max)).await;
    read.map_err(|_| Refusal(StatusCode::REQUEST_TIMEOUT, "the request took over a minute to arrive".to_owned()))?
        .map_err(|_| too_large())
}

/// An empty body stands for `{}`.
async fn json_of<T: serde::de::DeserializeOwned>(request: Request, bytes_max: usize) -> Answer<T> {
    let body = body_of(request, bytes_max).await?;
    let text = if body.trim_ascii().is_empty() { b"{}" } else { &body[..] };
    serde_json::from_slice(text)
        .map_err(|error| Refusal(StatusCode::BAD_REQUEST, format!("the request's JSON: {error}")))
}

/// Gives every answer its headers, and every error the same form.
async fn framed(Extension(peer): Extension<Peer>, request: Request, next: Next) -> Response {
    let mut response =
        if peer.is_excess { Refusal::from(too_many_connections()).into_response() } else { next.run(request).await };
    let (status, is_json) = (
        response.status(),
        response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json"),
    );
    if status.is_client_error() && !is_json {
        let text = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
        let text = if text.is_empty() {
            status.canonical_reason().unwrap_or_default().into()
        } else {
            String::from_utf8_lossy(&text)
        };
        response = Refusal(status, text.into_owned()).into_response();
    }
    let headers = [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if peer.is_excess {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// Lets the pages of the listed origins read answers. No cookie is ever used, so they must bring a token.
async fn across_origins(State(door): State<Arc<Door>>, request: Request, next: Next) -> Response {
    let is_listed = |origin: &&HeaderValue| {
        door.options.cors_origins.iter().any(|own| own.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
    };
    let Some(origin) = request.headers().get(header::ORIGIN).filter(is_listed).cloned() else {
        return next.run(request).await;
    };
    let mut response = if request.method() == Method::OPTIONS {
        StatusCode::NO_CONTENT.into_response()
    } else {
        next.run(request).await
    };
    let headers = [
        (header::VARY, "Origin"),
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, "Authorization, Content-Type"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response
}

pub fn routes(door: &Arc<Door>) -> Router {
    let model = Router::new()
        .route("/", get(api::model).put(api::publish).delete(api::delete))
        .route("/partitions", get(api::partitions))
        .route("/history", get(api::history))
        .route("/refresh", post(api::refresh))
        .route("/query", post(query::sql))
        .route("/fields", get(api::fields))
        .route("/tokens", post(api::issue))
        .route("/runs/{id}", get(api::run))
        .route("/runs/{id}/cancel", post(api::cancel))
        .route("/{switch}", post(api::switch));
    let mut routes = Router::new()
        .route("/health", get(api::health))
        .route("/metrics", get(api::metrics))
        .route("/api/login", post(api::log_in))
        .route("/api/logout", post(api::log_out))
        .route("/api/server", get(api::server))
        .route("/api/server/schedules", put(api::enable_schedules))
        .route("/api/history", get(api::all_history))
        .route("/api/models", get(api::models))
        .nest("/api/models/{model}", model);
    for (name, text) in FILES {
        let kind = match name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            _ => "application/json",
        };
        routes = routes.route(
            &format!("/{}", name.trim_start_matches("index.html")),
            get(([(header::CONTENT_TYPE, kind)], *text)),
        );
    }
    let requests = Rate::new(REQUESTS_A_SECOND_MAX, Duration::from_secs(1) / REQUESTS_A_SECOND_MAX);
    let api = Arc::new(Api { door: Arc::clone(door), requests });
    routes
        .layer(DefaultBodyLimit::max(REQUEST_BYTES_MAX))
        .layer(middleware::from_fn(framed))
        .layer(middleware::from_fn_with_state(Arc::clone(door), across_origins))
        .with_state(api)
}

pub async fn serve(door: Arc<Door>, routes: Router, Guest { socket, address, is_excess }: Guest) {
    let Ok(Ok(stream)) = tokio::time::timeout(GREETING_TIME_MAX, door.secure(socket, "http/1.1")).await else { return };
    let routes = TowerToHyperService::new(routes);
    let service = hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(Peer { address, is_excess });
        hyper::service::Service::call(&routes, request)
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    drop(
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(GREETING_TIME_MAX)
            .serve_connection(TokioIo::new(stream), service)
            .await,
    );
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_file_of_the_page_is_embedded() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/web")).unwrap();
        let mut names: Vec<String> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        assert_eq!(names, Vec::from_iter(super::FILES.iter().map(|(name, _)| *name)));
    }
}
