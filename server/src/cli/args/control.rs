//! The flags of the commands that take a run or a filter. The doc comments are the help text.

use clap::Args;

use super::{flags::BudgetArgs, run_filter::RunFilterArgs};

#[derive(Args)]
pub struct TargetArgs {
    /// One run, instead of the filters
    pub run: Option<String>,
    #[command(flatten)]
    pub filter: RunFilterArgs,
    /// List the runs that the filters select, and change none
    #[arg(long, conflicts_with = "run")]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct CancelArgs {
    #[command(flatten)]
    pub target: TargetArgs,
    /// The reason to record in the log
    #[arg(long)]
    pub reason: Option<String>,
}

#[derive(Args)]
pub struct RetryArgs {
    #[command(flatten)]
    pub target: TargetArgs,
    /// Continue with this model
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    #[command(flatten)]
    pub budget: BudgetArgs,
    /// Print the retry's id and exit. A server executes the retry
    #[arg(long, requires = "run")]
    pub detach: bool,
}

#[derive(Args)]
pub struct UpdateBudgetArgs {
    /// An open run or session
    pub run: String,
    #[command(flatten)]
    pub budget: BudgetArgs,
}
