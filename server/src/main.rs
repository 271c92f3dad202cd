#[global_allocator]
static ALLOCATOR: runlog::cli::Allocator = runlog::cli::Allocator;

fn main() -> std::process::ExitCode {
    runlog::cli::main()
}
