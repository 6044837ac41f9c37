//! Storage and sources that fail, stall or stop at every point. The result is the old version or the new one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tidemill::{ErrorKind, Load, QueryOptions, RefreshOptions, StoreOptions};
use tidemill_storage::medium::Watcher;

use crate::random_refreshes::seeds;
use crate::support::*;

const TOTAL: &str = "SELECT (SELECT sum(amount) FROM a) + (SELECT sum(amount) FROM b), (SELECT sum(amount) FROM a) - (SELECT sum(amount) FROM daily)";
const STATE: &str = "SELECT sum(amount) FROM b";

/// Two tables whose amounts always add up to 4,000, and a summary of one.
struct Ledger {
    database: Database,
    proxy: Proxy,
    project: Project,
}

impl Ledger {
    fn new(objects: Option<&Listening>) -> Self {
        let (database, proxy) = (Database::new(), Proxy::start());
        database.run(
            "CREATE TABLE a (id int PRIMARY KEY, day date, amount int, version int); CREATE TABLE b (id int PRIMARY KEY, amount int);
             INSERT INTO a SELECT n, DATE '2025-03-20' - n / 10, 10, 0 FROM generate_series(1, 300) n; INSERT INTO b VALUES (1, 1000)",
        );
        let mut project = Project::new(&format!(
            "[sources.db]\nurl = '{}'\nretries = 0\n[tables.a]\nsource = 'db'\nfrom = 'a'
            incremental = {{ column = 'day', archive = '9 years', refresh = '3 days', detect_changes = 'version' }}
            [tables.b]\nsource = 'db'\nfrom = 'b'\n[tables.daily]\nsql = 'SELECT day, sum(amount) AS amount FROM a GROUP BY 1'",
            database.url_at(proxy.port)
        ));
        project.objects = objects.map(|objects| objects.url.clone());
        project.refresh();
        Self { database, proxy, project }
    }

    fn transfer(&self, random: &mut StdRng) {
        let id = random.random_range(1..=300);
        self.database.run(&format!("UPDATE a SET amount = amount - 1, version = (SELECT max(version) + 1 FROM a) WHERE id = {id}; UPDATE b SET amount = amount + 1"));
    }

    #[track_caller]
    fn assert_whole(&self, what: &str) {
        assert_eq!(self.project.rows(TOTAL), ["4000|0"], "{what}");
    }

    /// The next refresh succeeds, and leaves no file that no version needs.
    #[track_caller]
    fn assert_recovers(&self, what: &str) {
        self.project.model().refresh(&RefreshOptions::default()).unwrap_or_else(|error| panic!("{what}: {error}"));
        self.assert_whole(what);
        self.project.assert_same(&self.database, STATE);
        let manifests = String::from_iter(
            self.project.stored_files("versions").iter().map(|file| std::fs::read_to_string(file).unwrap()),
        );
        for file in [self.project.stored_files("data"), self.project.stored_files("versions")].concat() {
            let name = file.file_name().unwrap().to_str().unwrap();
            assert!(name.parse::<u64>().is_ok() || manifests.contains(name), "{what}: {name} is left");
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Trouble {
    FailsOnce,
    /// As a process that dies.
    Stops,
    FillsUp,
    Delays,
    SourceIsCut,
}

fn watcher(trouble: Trouble, at: usize, count: &Arc<AtomicUsize>) -> Watcher {
    let count = Arc::clone(count);
    Arc::new(move |operation| {
        let (now, is_write) =
            (count.fetch_add(1, SeqCst), ["put", "create", "replace"].contains(&operation.kind) && !operation.is_done);
        std::thread::sleep(Duration::from_millis(if trouble == Trouble::Delays && now == at { 40 } else { 0 }));
        let fails = match trouble {
            Trouble::FailsOnce => now == at,
            Trouble::Stops => now >= at,
            Trouble::FillsUp => now >= at && is_write,
            _ => false,
        };
        if fails { Err(tidemill::Error::io(operation.key, "it was made to fail")) } else { Ok(()) }
    })
}

/// Consecutive seeds take each step of a refresh in turn, and `stride` leaves some out.
fn simulate(ledger: &Ledger, seeds: std::ops::Range<u64>, stride: usize) {
    use Trouble::*;
    let (project, is_over) = (&ledger.project, AtomicBool::new(false));
    let refresh = |trouble, at, load| {
        let count = Arc::default();
        let model =
            project.open_with(StoreOptions { watcher: Some(watcher(trouble, at, &count)), ..StoreOptions::default() });
        (
            model.and_then(|model| model.refresh(&RefreshOptions { load, ..RefreshOptions::default() })),
            count.load(SeqCst),
        )
    };
    let simulation = || {
        let warmed = (0..4).map(|seed| {
            (ledger.transfer(&mut StdRng::seed_from_u64(seed)), refresh(Delays, usize::MAX, Load::Incremental).1).1
        });
        let steps = warmed.max().unwrap();
        for seed in seeds {
            let (mut random, turn) = (StdRng::seed_from_u64(seed), seed as usize * stride);
            let trouble = [FailsOnce, Stops, FillsUp, Delays, SourceIsCut]
                [if turn < steps { turn / stride % 2 } else { random.random_range(0..5) }];
            let (what, before) = (format!("seed {seed}: {trouble:?} at {}", turn % steps), project.rows(STATE));
            ledger.transfer(&mut random);
            ledger.proxy.set(if trouble == SourceIsCut {
                Fault::CutAfter(random.random_range(0..12_000))
            } else {
                Fault::None
            });
            let outcome =
                refresh(trouble, turn % steps, if random.random_bool(0.2) { Load::Full } else { Load::Incremental }).0;
            ledger.proxy.set(Fault::None);
            match outcome {
                Ok(_) => assert_eq!(project.rows(STATE), ledger.database.rows(STATE), "{what}"),
                Err(error) if trouble == Delays || error.kind() == ErrorKind::Bug => panic!("{what}: {error}"),
                Err(_) => {
                    assert!(trouble == Stops || project.rows(STATE) == before, "{what}: it failed, and published")
                }
            }
            ledger.assert_recovers(&what);
        }
    };
    std::thread::scope(|scope| {
        let (model, is_over) = (project.model(), &is_over);
        scope.spawn(move || {
            while !is_over.load(SeqCst) {
                assert_eq!(rows_of(&model, TOTAL, QueryOptions::default()).unwrap(), ["4000|0"]);
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        let outcome = scope.spawn(simulation).join();
        is_over.store(true, SeqCst);
        outcome.unwrap();
    });
}

#[test]
fn simulation_on_disk() {
    simulate(&Ledger::new(None), seeds(120), 1);
}

#[test]
fn simulation_in_object_storage() {
    simulate(&Ledger::new(Some(&Listening::s3())), seeds(8), 13);
}

#[test]
fn a_killed_refresh_leaves_a_whole_version() {
    let ledger = Ledger::new(None);
    let start = |load: &str| {
        ledger
            .project
            .command(&format!("refresh model.toml --as-of 2025-03-20 --load {load}"))
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    let began = std::time::Instant::now();
    assert!(start("full").wait().unwrap().success());
    let time = began.elapsed();
    for seed in seeds(30) {
        let mut random = StdRng::seed_from_u64(seed);
        ledger.transfer(&mut random);
        let mut process = start(["full", "incremental"][seed as usize % 2]);
        std::thread::sleep(time.mul_f64(random.random_range(0.1..1.1)));
        process.kill().and_then(|()| process.wait()).unwrap();
        ledger.assert_whole(&format!("seed {seed}"));
        if seed % 3 == 2 {
            ledger.assert_recovers(&format!("seed {seed}"));
        }
    }
    assert_eq!(ledger.project.rows("SELECT count(*) FROM system.history WHERE status IN ('running', 'queued')"), ["0"]);
}

#[test]
fn damage_to_any_file_gives_the_right_answer_or_names_the_file() {
    let ledger = Ledger::new(None);
    let project = &ledger.project;
    ledger.transfer(&mut StdRng::seed_from_u64(0));
    project.refresh();
    project.run("pause model.toml").unwrap();
    let everything = "SELECT * FROM a JOIN daily USING (day), b, (SELECT count(*) FROM system.history)";
    let (expected, files) = (
        project.rows(everything),
        ["", "data", "versions", "history"].map(|folder| project.stored_files(folder)).concat(),
    );
    for file in files.iter().filter(|file| file.is_file() && file.metadata().unwrap().len() > 0) {
        let (whole, name) = (std::fs::read(file).unwrap(), file.file_name().unwrap().to_str().unwrap());
        for share in [0.0, 0.02, 0.3, 0.6, 0.99] {
            for is_cut in [false, true] {
                if is_cut {
                    std::fs::write(file, &whole[..(whole.len() as f64 * share) as usize]).unwrap()
                } else {
                    flip_byte(file, share)
                }
                let model = project.model();
                match model.state().and_then(|_| rows_of(&model, everything, QueryOptions::default())) {
                    Ok(rows) => assert_same_rows(rows, expected.clone(), name),
                    Err(error) => assert_mentions(error, &[name]),
                }
                drop(model);
                std::fs::write(file, &whole).unwrap();
            }
        }
    }
}
