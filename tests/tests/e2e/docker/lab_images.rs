//! The images that the lab makes for the other tests.

use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;

use octo_tests::{Backend, Sandbox, lab};

use super::Tag;

#[test]
fn a_program_from_a_private_folder_runs_as_any_user() {
    let sandbox = Sandbox::new(Backend::Docker);
    let program = sandbox.script("private/whoami", "id -u");
    for path in [&program, &sandbox.path("private")] {
        set_permissions(path, Permissions::from_mode(0o700)).unwrap();
    }
    let image = Tag(lab::image(sandbox.project(), &[&program]));
    let ran = lab::docker(&["run", "--rm", "--network=none", "--user=65534", &image.0, program.to_str().unwrap()]);
    assert_eq!(ran.ok().lines(), ["65534"]);
}
