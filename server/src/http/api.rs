//! The requests that are not queries.

use std::sync::Arc;

use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use chrono::TimeDelta;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidemill::service::{Asked, JobRequest};
use tidemill::{Error, FileFormat, ResultWriter, Switch};

use super::{Answer, Api, Caller, Peer, Refusal, authorization, body_of, json_of};
use crate::door::LOGIN_LASTS;

const SMALL_BYTES_MAX: usize = 64 << 10;
const MODEL_BYTES_MAX: usize = 2 << 20;
const TOKEN_BYTES_MAX: usize = 4 << 10;
const TOKEN_SECONDS: u32 = 900;
const RUNS_MAX: usize = 1000;

fn answer(outcome: tidemill::Result<impl Serialize>) -> Answer {
    Ok(Json(outcome?).into_response())
}

fn done(outcome: tidemill::Result<()>) -> Answer {
    answer(outcome.map(|()| json!({})))
}

/// These read and sync files, which must not hold up the other connections of the thread.
async fn blocking(work: impl FnOnce() -> Answer + Send + 'static) -> Answer {
    tokio::task::spawn_blocking(work).await.map_err(Error::bug)?
}

pub async fn health(State(api): State<Arc<Api>>) -> Answer {
    answer(Ok(json!({ "status": "ok", "mode": api.door.service.mode() })))
}

pub async fn metrics(Caller { service, identity }: Caller) -> Answer {
    blocking(move || {
        Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], service.metrics(&identity)?).into_response())
    })
    .await
}

pub async fn log_in(State(api): State<Arc<Api>>, Extension(peer): Extension<Peer>, request: Request) -> Answer {
    // Serde's own message could quote the password.
    let given: Map<String, Value> = json_of(request, SMALL_BYTES_MAX)
        .await
        .map_err(|refusal| Refusal(refusal.0, "send {\"user\": …, \"password\": …}".to_owned()))?;
    let (accounts, [user, password]) = (
        api.door.service.accounts(),
        ["user", "password"].map(|key| given.get(key).and_then(Value::as_str).unwrap_or_default()),
    );
    let identity = api.door.log_in(peer.address, user, || accounts.log_in(user, password))?;
    answer(accounts.sign(&identity, LOGIN_LASTS).map(|token| json!({ "token": token })))
}

pub async fn issue(Caller { service, identity }: Caller, Path(model): Path<String>, request: Request) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Wanted {
        role: String,
        #[serde(default)]
        name: String,
        #[serde(default)]
        attributes: Map<String, Value>,
        seconds: Option<u32>,
    }
    let Wanted { role, name, attributes, seconds } = json_of(request, TOKEN_BYTES_MAX).await?;
    let text = |(name, value): (String, Value)| (name, value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    let attributes = attributes.into_iter().filter(|(_, value)| !value.is_null()).map(text).collect();
    let (viewer, seconds) = (tidemill::Viewer { name, role: Some(role), attributes }, seconds.unwrap_or(TOKEN_SECONDS));
    let token = service.issue(&identity, &model, viewer, TimeDelta::seconds(seconds.into()));
    answer(token.map(|token| json!({ "token": token, "seconds": seconds })))
}

/// What a question can name.
pub async fn fields(Caller { service, identity }: Caller, Path(model): Path<String>) -> Answer {
    let asked = Asked::new(&identity, &model);
    let table = |table: tidemill::Listed| {
        let columns = Vec::from_iter(table.columns.fields().iter().map(|field| super::query::described(field)));
        json!({ "name": table.name, "is_view": table.view.is_some(), "columns": columns })
    };
    let tables =
        Vec::from_iter(service.tables(&asked).await?.into_iter().filter(|table| table.schema == "public").map(table));
    let measures = service
        .measures(&asked)
        .await?
        .into_iter()
        .map(|(name, description)| json!({ "name": name, "description": description }));
    answer(Ok(json!({ "tables": tables, "measures": Vec::from_iter(measures) })))
}

pub async fn log_out(Caller { service, .. }: Caller, headers: HeaderMap) -> Answer {
    let token =
        authorization(&headers).and_then(|header| header.split_once(' ')).unwrap_or_default().1.trim().to_owned();
    blocking(move || done(service.accounts().give_up(&token))).await
}

pub async fn server(Caller { service, identity }: Caller) -> Answer {
    answer(service.status(&identity))
}

pub async fn enable_schedules(Caller { service, identity }: Caller, request: Request) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Wanted {
        enabled: bool,
    }
    let Wanted { enabled } = json_of(request, SMALL_BYTES_MAX).await?;
    blocking(move || done(service.enable_schedules(&identity, enabled))).await
}

pub async fn models(Caller { service, identity }: Caller) -> Answer {
    blocking(move || answer(service.models(&identity))).await
}

pub async fn model(Caller { service, identity }: Caller, Path(model): Path<String>) -> Answer {
    blocking(move || answer(service.model(&identity, &model))).await
}

pub async fn partitions(Caller { service, identity }: Caller, Path(model): Path<String>) -> Answer {
    blocking(move || {
        let batch = service.partitions(&identity, &model)?;
        let mut writer = ResultWriter::new(Vec::new(), FileFormat::Json, batch.schema_ref()).map_err(Error::bug)?;
        let json = writer.write(&batch).and_then(|()| writer.finish()).map_err(Error::bug)?;
        Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
    })
    .await
}

#[derive(Deserialize)]
pub struct Page {
    limit: Option<usize>,
}

async fn runs(Caller { service, identity }: Caller, model: Option<String>, Page { limit }: Page) -> Answer {
    blocking(move || answer(service.history(&identity, model.as_deref(), limit.unwrap_or(50).min(RUNS_MAX)))).await
}

pub async fn history(caller: Caller, Path(model): Path<String>, Query(page): Query<Page>) -> Answer {
    runs(caller, Some(model), page).await
}

pub async fn all_history(caller: Caller, Query(page): Query<Page>) -> Answer {
    runs(caller, None, page).await
}

pub async fn run(Caller { service, identity }: Caller, Path((model, id)): Path<(String, u64)>) -> Answer {
    answer(service.run(&identity, &model, id))
}

pub async fn cancel(Caller { service, identity }: Caller, Path((model, id)): Path<(String, u64)>) -> Answer {
    blocking(move || done(service.cancel(&identity, &model, id))).await
}

pub async fn delete(Caller { service, identity }: Caller, Path(model): Path<String>) -> Answer {
    blocking(move || done(service.set(&identity, &model, Switch::Delete))).await
}

pub async fn switch(Caller { service, identity }: Caller, Path((model, switch)): Path<(String, String)>) -> Answer {
    let switch = match switch.as_str() {
        "pause" => Switch::Pause,
        "resume" => Switch::Resume,
        "restore" => Switch::Undelete,
        "checkout" => Switch::CheckOut,
        "checkin" => Switch::CheckIn { force: false },
        _ => return Ok(StatusCode::NOT_FOUND.into_response()),
    };
    blocking(move || done(service.set(&identity, &model, switch))).await
}

#[derive(Deserialize)]
pub struct Patience {
    #[serde(default)]
    wait: bool,
}

async fn queued(Caller { service, identity }: &Caller, model: &str, id: u64, Patience { wait }: Patience) -> Answer {
    if wait {
        answer(service.wait(identity, model, id).await)
    } else {
        Ok((StatusCode::ACCEPTED, Json(json!({ "run_id": id }))).into_response())
    }
}

pub async fn publish(
    caller: Caller,
    Path(model): Path<String>,
    Query(patience): Query<Patience>,
    request: Request,
) -> Answer {
    let text = String::from_utf8(body_of(request, MODEL_BYTES_MAX).await?.into())
        .map_err(|_| Error::model("the model is not UTF-8 text"))?;
    let id = caller.service.publish(&caller.identity, &model, text).await?;
    queued(&caller, &model, id, patience).await
}

pub async fn refresh(
    caller: Caller,
    Path(model): Path<String>,
    Query(patience): Query<Patience>,
    request: Request,
) -> Answer {
    let mut keys: Map<String, Value> = json_of(request, SMALL_BYTES_MAX).await?;
    let unfit = |error| Error::model(format!("the request's JSON: {error}"));
    let mut name = |key| serde_json::from_value(keys.remove(key).unwrap_or_default()).map_err(unfit);
    let (schedule, configuration) = (name("schedule")?, name("configuration")?);
    let request = JobRequest { schedule, configuration, choice: serde_json::from_value(keys.into()).map_err(unfit)? };
    let id = tokio::task::block_in_place(|| caller.service.refresh(&caller.identity, &model, request))?;
    queued(&caller, &model, id, patience).await
}
