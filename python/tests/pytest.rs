//! Runs the pytest tests on the library that cargo has just built.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::Path;
use std::process::Command;

#[test]
fn the_package_works() {
    let (own, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let (package, built) = (folder.path().join("tidemill"), format!("{DLL_PREFIX}_tidemill{DLL_SUFFIX}"));
    std::fs::create_dir(&package).unwrap();
    std::fs::copy(own.join("tidemill/__init__.py"), package.join("__init__.py")).unwrap();
    std::fs::copy(std::env::current_exe().unwrap().with_file_name(built), package.join("_tidemill.so")).unwrap();
    let mut command = Command::new(std::env::var_os("TIDEMILL_TEST_PYTHON").unwrap_or("python3".into()));
    command.args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]).arg(own.join("tests"));
    let output = command.current_dir(&folder).env("PYTHONPATH", folder.path()).output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}
