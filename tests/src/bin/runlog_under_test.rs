//! The `runlog` binary. Cargo builds only a package's own binaries for its tests.

#[global_allocator]
static ALLOCATOR: runlog::cli::Allocator = runlog::cli::Allocator;

fn main() -> std::process::ExitCode {
    runlog::cli::main()
}
