//! The scheduler, the queue, the cache and notices, through the library and on a clock that the tests move.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use chrono::TimeDelta;
use futures::StreamExt;
use futures::executor::block_on;
use tidemill::service::{Asked, JobRequest, Mail, Mode, Service, ServiceOptions};
use tidemill::{Configuration, Event, Identity, RefreshOptions, Run, RunStatus, StoreOptions, Switch};

use crate::derived::shop;
use crate::support::*;

const HOURLY: &str = "[schedules.hourly]\ncron = '0 * * * *'\n";

struct Running {
    service: Service,
    admin: Identity,
    /// While it is set, each job stops at its first table.
    is_held: Arc<AtomicBool>,
}

impl Running {
    fn start(project: &Project, options: ServiceOptions) -> Self {
        let is_held = Arc::new(AtomicBool::new(false));
        let held = Arc::clone(&is_held);
        let wait = Arc::new(move |_: Event<'_>| eventually("the job is let go", || !held.load(SeqCst)));
        let options = ServiceOptions {
            store: project.options(StoreOptions::default()),
            progress: options.progress.clone().or(Some(wait)),
            ..options
        };
        // Jobs that give way to everything would hardly run beside the other tests.
        let options = ServiceOptions { equal_priority: true, ..options };
        let service = Service::start(project.path(".tidemill"), options).unwrap();
        service.accounts().ensure_admin(None).unwrap();
        service.tick().unwrap();
        Self { admin: service.accounts().identity("admin").unwrap(), service, is_held }
    }

    fn runs(&self, model: &str) -> Vec<Run> {
        self.service.history(&self.admin, Some(model), 1000).unwrap().into_iter().rev().collect()
    }

    fn statuses(&self) -> String {
        Vec::from_iter(self.runs("shop").iter().skip(1).map(|run| run.status.word())).join(" ")
    }

    /// Moves the clock, and waits for what that starts.
    fn pass(&self, project: &Project, minutes: i64) {
        project.pass(TimeDelta::minutes(minutes));
        self.service.tick().unwrap();
        self.runs("shop").iter().rev().take(3).for_each(|run| drop(self.wait("shop", run.id)));
    }

    fn wait(&self, model: &str, id: u64) -> Run {
        block_on(self.service.wait(&self.admin, model, id)).unwrap()
    }

    fn refresh(&self, model: &str) -> u64 {
        self.service.refresh(&self.admin, model, JobRequest::default()).unwrap()
    }
}

/// Adds a copy of the project's model under another name.
fn copy(project: &Project, name: &str) {
    project.write(
        "copy.toml",
        std::fs::read_to_string(project.path("model.toml")).unwrap().replace("'shop'", &format!("'{name}'")),
    );
    project.run("refresh copy.toml").unwrap();
}

#[test]
fn a_daily_schedule_runs_once_a_day_over_both_clock_changes() {
    for start in ["2025-03-28", "2025-10-24"] {
        let project = shop(
            "[schedules.nightly]\ncron = '30 2 * * *'\ntables = ['stores']\n[schedules.off]\ncron = '* * * * *'\nenabled = false",
        );
        project.edit_model("#model", "time_zone = 'Europe/Berlin'");
        project.set_day(start);
        project.refresh();
        let running = Running::start(&project, ServiceOptions::default());
        (0..4 * 48).for_each(|_| running.pass(&project, 30));
        let runs =
            project.rows("SELECT started_at::date, run_by, tables FROM system.history WHERE schedule IS NOT NULL");
        let expected = day(start)
            .iter_days()
            .skip(1)
            .take(4)
            .map(|day| format!("{day}|unattended|stores: skipped (its files have not changed)"));
        assert_eq!(runs, Vec::from_iter(expected));
    }
}

#[test]
fn the_queue_survives_a_restart_and_a_missed_run_is_made_up_once() {
    let project = shop(HOURLY);
    project.refresh();
    let first = Running::start(&project, ServiceOptions::default());
    first.is_held.store(true, SeqCst);
    let (interrupted, waiting) = (first.refresh("shop"), {
        eventually("it runs", || first.statuses() == "running");
        first.refresh("shop")
    });
    let is_held = Arc::clone(&first.is_held);
    drop(first);
    is_held.store(false, SeqCst);
    eventually("it is queued again", || project.model().history(9).unwrap().len() == 4);
    project.pass(TimeDelta::hours(10));
    let second = Running::start(&project, ServiceOptions::default());
    eventually("all have run", || second.statuses() == "cancelled succeeded succeeded succeeded");
    assert_eq!(
        (second.wait("shop", interrupted).status, second.wait("shop", waiting).status),
        (RunStatus::Cancelled, RunStatus::Succeeded)
    );
    second.pass(&project, 1);
    assert_eq!(second.runs("shop").iter().filter(|run| run.schedule.is_some()).count(), 1);
}

#[test]
fn jobs_take_turns_and_can_be_cancelled() {
    let project = shop(HOURLY);
    project.refresh();
    ["second", "third"].iter().for_each(|name| copy(&project, name));
    let running = Running::start(&project, ServiceOptions { max_jobs: Some(1), ..ServiceOptions::default() });
    running.service.set(&running.admin, "third", Switch::Pause).unwrap();
    running.is_held.store(true, SeqCst);
    for _ in 0..2 {
        project.pass(TimeDelta::hours(1));
        running.service.tick().unwrap();
    }
    eventually("the first job runs", || running.runs("second")[1].status == RunStatus::Running);
    assert_eq!(running.statuses(), "cancelled queued");
    assert_mentions(running.runs("shop")[1].error.clone().unwrap(), &["still waiting when its schedule fired again"]);

    let (urgent, unwanted) = (running.refresh("third"), running.refresh("shop"));
    running.service.cancel(&running.admin, "shop", unwanted).unwrap();
    running.service.cancel(&running.admin, "second", 2).unwrap();
    running.service.tick().unwrap();
    running.is_held.store(false, SeqCst);
    assert_eq!(
        (running.wait("second", 2).status, running.wait("third", urgent).status),
        (RunStatus::Cancelled, RunStatus::Succeeded)
    );
    running.pass(&project, 0);
    assert_eq!(
        project.rows("SELECT model FROM system.usage WHERE event = 'refresh'"),
        ["second", "third", "second", "shop"]
    );
}

#[test]
fn schedules_stop_for_a_rollback_a_deletion_and_the_administrator() {
    let project = shop(HOURLY);
    project.refresh();
    let running = Running::start(&project, ServiceOptions::default());
    project.edit_model("sales.csv", "a broken edit");
    let scheduled = || {
        running.runs("shop").iter().filter(|run| run.schedule.is_some() && run.status == RunStatus::Succeeded).count()
    };
    let switch = |command: &str| match command {
        "off" | "on" => running.service.enable_schedules(&running.admin, command == "on").unwrap(),
        _ => drop(project.run(command).unwrap()),
    };
    for (at, (stop, resume)) in
        [("rollback model.toml --to 1", "resume shop"), ("delete shop", "restore shop"), ("off", "on")]
            .into_iter()
            .enumerate()
    {
        switch(stop);
        running.pass(&project, 120);
        switch(resume);
        running.pass(&project, 0);
        assert_eq!(scheduled(), at, "{stop}");
        running.pass(&project, 60);
        assert_eq!(scheduled(), at + 1, "{resume}");
    }
}

#[test]
fn a_scheduled_job_has_its_own_login_and_is_authorised_when_it_starts() {
    let database = sales_database();
    database.run("CREATE ROLE nightly LOGIN; GRANT SELECT ON sales TO nightly");
    let schedule = "run_as = 'ann'\ncredentials.db = { user = 'nightly', password = { secret = 'night' } }";
    let project = Project::on(
        &database,
        &format!("[tables.who]\nsource = 'db'\nquery = 'SELECT current_user::text AS name'\n{HOURLY}{schedule}"),
    );
    project.refresh();
    project.run_with(&["secret", "set", "night"], "hunter2\n").unwrap();
    project.run("user add ann --no-password").unwrap();
    let running = Running::start(&project, ServiceOptions::default());
    running.pass(&project, 60);
    project.run("user grant ann shop contributor").unwrap();
    running.pass(&project, 60);
    assert_eq!(
        project.rows("SELECT run_by, status, error FROM system.history WHERE run_id > 1"),
        ["ann|failed|it runs as `ann`, who is not a contributor of `shop`", "ann|succeeded|NULL"]
    );
    assert_eq!(project.rows("FROM who"), ["nightly"]);
    assert_eq!(project.run("secret list --format csv").unwrap(), "name\nnight\n");
    let leaks = std::process::Command::new("grep").args(["-r", "hunter2"]).arg(project.path("")).output().unwrap();
    assert_eq!(leaks.status.code(), Some(1));
    project.write("key", "another key, which is just as long as it must be");
    running.pass(&project, 60);
    assert_mentions(
        running.runs("shop").pop().unwrap().error.unwrap(),
        &["secret `night` was not sealed with the key"],
    );
}

#[test]
fn a_connector_that_panics_and_then_hangs_fails_twice_and_then_works() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let project = Project::new(&format!(
        "[sources.db]\nurl = '{}'\ntimeout = '2 seconds'\n[tables.sales]\nsource = 'db'\nfrom = 'sales'\n{HOURLY}",
        database.url_at(proxy.port)
    ));
    project.refresh();
    // Rows are reported from within the connector's read.
    let has_panicked = AtomicBool::new(false);
    let progress = Arc::new(move |event: Event<'_>| {
        assert!(!matches!(event, Event::Rows(_)) || has_panicked.swap(true, SeqCst), "on purpose")
    });
    let running = Running::start(&project, ServiceOptions { progress: Some(progress), ..ServiceOptions::default() });
    for fault in [Fault::None, Fault::StallAfter(50_000), Fault::None] {
        proxy.set(fault);
        running.pass(&project, 60);
    }
    assert_eq!(running.statuses(), "failed failed succeeded");
}

/// A server on loopback that keeps the body of each request or mail.
fn inbox(speaks_smtp: bool) -> (u16, Arc<Mutex<Vec<String>>>) {
    let (listener, received) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (port, kept) = (listener.local_addr().unwrap().port(), Arc::clone(&received));
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let mut reader = BufReader::new(socket.try_clone().unwrap());
            let mut lines = reader.by_ref().lines().map_while(Result::ok);
            if !speaks_smtp {
                let length = lines
                    .take_while(|line| !line.is_empty())
                    .filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
                    .last();
                kept.lock().unwrap().push(std::io::read_to_string(reader.take(length.unwrap())).unwrap());
                socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
                continue;
            }
            socket.write_all(b"220 ready\r\n").unwrap();
            while let Some(command) = lines.next() {
                if command == "DATA" {
                    socket.write_all(b"354 go on\r\n").unwrap();
                    kept.lock()
                        .unwrap()
                        .push(lines.by_ref().take_while(|line| line != ".").collect::<Vec<_>>().join("\n"));
                }
                drop(socket.write_all(b"250 ok\r\n"));
            }
        }
    });
    (port, received)
}

#[test]
fn owners_are_told_once_for_each_spell_of_trouble() {
    let ((hook_port, posts), (smtp_port, mails)) = (inbox(false), inbox(true));
    let project = shop(HOURLY);
    project.refresh_with(&RefreshOptions { user: Some("ann".to_owned()), ..RefreshOptions::default() });
    project.run("user add ann --no-password --email ann@example.com").unwrap();
    let mail = Some(Mail { url: format!("smtp://127.0.0.1:{smtp_port}"), from: "tidemill@example.com".to_owned() });
    let running = Running::start(&project, ServiceOptions { mail, ..ServiceOptions::default() });
    let spell = |hours: usize| {
        std::fs::rename(project.path("sales.csv"), project.path("away")).unwrap();
        for _ in 0..hours {
            running.pass(&project, 60);
            running.service.tick().unwrap();
            eventually("the notices are out", || running.service.status(&running.admin).unwrap().notices_waiting == 0);
        }
        std::fs::rename(project.path("away"), project.path("sales.csv")).unwrap();
        running.pass(&project, 60);
    };
    spell(3);
    assert_eq!(mails.lock().unwrap().len(), 1);
    assert_mentions(
        mails.lock().unwrap().concat(),
        &["To: ann@example.com", "Subject: [tidemill] shop: refresh failed", "schedule `hourly`"],
    );

    project
        .edit_model("#model", &format!("stale_after = '150 minutes'\nowners = ['http://127.0.0.1:{hook_port}/hook']"));
    project.model().refresh(&RefreshOptions::default()).unwrap();
    spell(5);
    spell(1);
    let events = Vec::from_iter(
        posts
            .lock()
            .unwrap()
            .iter()
            .map(|body| serde_json::from_str::<serde_json::Value>(body).unwrap()["event"].clone()),
    );
    assert_eq!(events, ["failed", "stale", "failed"]);
}

#[test]
fn the_longest_idle_model_is_unloaded_and_none_from_under_a_query() {
    let project = shop("");
    project.refresh();
    ["a", "b", "c"].iter().for_each(|name| copy(&project, name));
    // Room for three.
    let running = Running::start(
        &project,
        ServiceOptions { memory_bytes: Some(7 << 20), mode: Mode::Query, ..ServiceOptions::default() },
    );
    let start =
        |model: &str, sql: &str| block_on(running.service.query(&Asked::new(&running.admin, model), sql)).unwrap();
    let open = start("shop", "SELECT * FROM range(1000000)");
    ["a", "b", "a", "c", "b"].iter().for_each(|model| _ = block_on(start(model, "FROM sales").count()));
    assert_eq!(block_on(open.fold(0, async |rows, batch| rows + batch.unwrap().num_rows())), 1_000_000);
    let events = project.rows("SELECT event || ' ' || model FROM system.usage WHERE event <> 'query'");
    assert_eq!(events, ["load shop", "load a", "load b", "unload b", "load c", "unload a", "load b"]);
    assert_mentions(
        running.service.refresh(&running.admin, "a", JobRequest::default()).unwrap_err(),
        &["--mode query"],
    );
}

#[test]
fn a_job_waits_for_room() {
    let project = shop("");
    project.refresh();
    ["a", "b"].iter().for_each(|name| copy(&project, name));
    let running = Running::start(&project, ServiceOptions { memory_bytes: Some(7 << 20), ..ServiceOptions::default() });
    let start = |model: &str| {
        block_on(running.service.query(&Asked::new(&running.admin, model), "SELECT * FROM range(1000000)")).unwrap()
    };
    let mut open = vec![start("a"), start("b")];
    let id = running.service.refresh(
        &running.admin,
        "shop",
        JobRequest {
            choice: Configuration { tables: names("sales"), ..Configuration::default() },
            ..JobRequest::default()
        },
    );
    running.service.tick().unwrap();
    assert_eq!(running.statuses(), "queued");
    open.pop();
    assert_eq!(running.wait("shop", id.unwrap()).status, RunStatus::Succeeded);
    assert_eq!(project.rows("SELECT model FROM system.usage WHERE event = 'unload'"), ["b"]);
}
