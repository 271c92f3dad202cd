//! Writes the list of the console's files that `console/assets.rs` embeds.

use std::{env, error::Error, fmt::Write, fs, path::Path};

const ASSET_DIRECTORY: &str = "src/console/assets";

/// Appends the paths of the files under `directory`, relative to `ASSET_DIRECTORY`.
fn collect_paths(directory: &str, paths: &mut Vec<String>) -> std::io::Result<()> {
    for entry in fs::read_dir(Path::new(ASSET_DIRECTORY).join(directory))? {
        let entry = entry?;
        let path = format!("{directory}{}", entry.file_name().display());
        if entry.file_type()?.is_dir() {
            collect_paths(&format!("{path}/"), paths)?;
        } else if [".css", ".html", ".js", ".svg"].iter().any(|suffix| path.ends_with(suffix)) {
            paths.push(path);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={ASSET_DIRECTORY}");
    let mut paths = Vec::new();
    collect_paths("", &mut paths)?;
    paths.sort();
    let mut entries = String::new();
    for path in paths {
        let file = format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/{ASSET_DIRECTORY}/{path}\")");
        writeln!(entries, "({path:?}, include_str!({file})),")?;
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("assets.rs"), format!("&[{entries}]"))?;
    Ok(())
}
