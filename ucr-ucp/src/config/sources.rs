//! Where values come from: UCX's files, then the environment.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use configparser::ini::Ini;

/// By name: the text of the value, and the assignment with where it was made.
pub type Assignments = BTreeMap<String, (String, String)>;

/// Keys that confine a section of a file to some hardware, under names that only UCX knows.
const CONDITIONS: [&str; 3] = ["CPU vendor", "CPU model", "Product name"];

/// Each file outranks those before it.
fn files(own: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let chosen = ["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(env::var_os);
    let directories = ["/etc/ucx".into()].into_iter().chain(chosen).chain([".".into()]);
    directories.map(|it| Path::new(&it).join("ucx.conf")).chain(own.map(Into::into))
}

/// The variables in a file, of which there are none if it is absent or not for this user.
fn read_file(path: &Path) -> Result<Vec<(String, String)>, String> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) => {
            use ErrorKind::*;
            let is_absent = matches!(error.kind(), NotFound | NotADirectory | PermissionDenied);
            return if is_absent { Ok(Vec::new()) } else { Err(error.to_string()) };
        }
    };
    let mut ini = Ini::new_cs();
    ini.set_default_section("");
    let text = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned();
    let sections: BTreeMap<_, _> = ini.read(text)?.into_iter().collect();
    let applying =
        sections.into_values().filter(|it| !CONDITIONS.iter().any(|&key| it.contains_key(key)));
    let variable = |(name, value): (String, Option<String>)| match value {
        Some(value) if !name.contains(char::is_whitespace) => Ok((name, value)),
        _ => Err(format!("the line with {name:?} is not of the form NAME=VALUE")),
    };
    applying.flatten().map(variable).collect()
}

/// What is set, and why any file was passed over. `{client}_UCX_X` outranks `UCX_X`.
pub fn assignments(client: &str, own_file: Option<&Path>) -> (Assignments, Vec<String>) {
    let (mut variables, mut faults) = (Vec::new(), Vec::new());
    for path in files(own_file) {
        let place = format!(" in {}", path.display());
        match read_file(&path) {
            Ok(found) => variables.extend(found.into_iter().map(|it| (it, place.clone()))),
            Err(why) => faults.push(format!("{} is not used: {why}", path.display())),
        }
    }
    variables.extend(env::vars_os().map(|(name, value)| {
        ((name.to_string_lossy().into(), value.to_string_lossy().into()), String::new())
    }));
    let mut assignments = Assignments::new();
    for prefix in ["UCX_".into(), format!("{client}_UCX_")] {
        for ((variable, text), place) in &variables {
            if let Some(name) = variable.strip_prefix(&prefix) {
                assignments
                    .insert(name.into(), (text.clone(), format!("{variable}={text}{place}")));
            }
        }
    }
    (assignments, faults)
}
