//! Exports and imports a tenant's usage, which its runs' logs cannot reproduce once some are erased.

use std::sync::Arc;

use futures::{StreamExt, stream};
use runlog_common::{
    codec::decode,
    error::{Error, Result},
    kv::KeyRange,
    names,
};
use runlog_kernel::state::keys;
use runlog_proto::{catalog::Ledger, ids, v1};
use serde::{Deserialize, Serialize};

use super::{USAGE_LINE_TYPE, parse_line_data, write_line};
use crate::{Engine, ResponseStream, usage::add_to_sum};

/// The sums in one line, and so in one transaction of an import.
const SUMS_PER_LINE: usize = 500;
/// The last day of the year 9999.
const MAX_DAY: u64 = 2_932_896;

#[derive(Serialize, Deserialize)]
struct UsageData {
    sums: Vec<UsageSum>,
}

#[derive(Serialize, Deserialize)]
struct UsageSum {
    user: String,
    /// Days count from the Unix epoch.
    day: u64,
    agent: String,
    model: String,
    ledger: Ledger,
}

impl Engine {
    pub(super) fn export_usage(self: &Arc<Self>, tenant: Arc<str>) -> ResponseStream<String> {
        let range = KeyRange::from_prefix(&keys::extend(&keys::user_usage_prefix(), &*tenant));
        let initial_state = (self.clone(), tenant, range, true);
        let lines =
            stream::try_unfold(initial_state, |(engine, tenant, mut range, is_first)| async move {
                if is_first {
                    engine.aggregate_usage().await?;
                }
                if range.begin >= range.end {
                    return Ok(None);
                }
                let (mut sums, mut text) = (Vec::new(), String::new());
                for (key, value) in engine.db.read_page(&mut range, SUMS_PER_LINE).await? {
                    let (user, day, agent, model) = keys::unpack_suffix(&range, &key)?;
                    sums.push(UsageSum { user, day, agent, model, ledger: decode(&value)? });
                }
                if let Some(UsageSum { user, day, agent, model, .. }) = sums.first() {
                    let id = ids::stable_id("usage_", &[user, &day.to_string(), agent, model], 16);
                    write_line(&mut text, &tenant, USAGE_LINE_TYPE, &id, &UsageData { sums })?;
                }
                Ok(Some((text, (engine, tenant, range, false))))
            });
        lines.boxed()
    }

    /// Raises each stored sum to the file's, so that a repeated import counts nothing twice.
    pub(super) async fn import_usage(&self, line: &v1::Event) -> Result<()> {
        let UsageData { sums } = parse_line_data(line)?;
        if sums.len() > SUMS_PER_LINE {
            return Err(Error::invalid("sums", format_args!("a line has at most {SUMS_PER_LINE}")));
        }
        for UsageSum { user, day, agent, .. } in &sums {
            names::check_label("user", user).and(names::check_label("agent", agent))?;
            if *day > MAX_DAY {
                return Err(Error::invalid("day", format_args!("{day} is over {MAX_DAY}")));
            }
        }
        let transaction = self.db.run_transaction(|buffer| {
            for UsageSum { user, day, agent, model, ledger } in &sums {
                let (tenant, suffix) = (&line.tenant, (day, agent, model));
                let user_key =
                    keys::extend(&keys::extend(&keys::user_usage_prefix(), (tenant, user)), suffix);
                let tenant_key =
                    keys::extend(&keys::extend(&keys::tenant_usage_prefix(), tenant), suffix);
                let increase = *ledger - buffer.read(&user_key)?.unwrap_or_default();
                if increase != Ledger::default() {
                    add_to_sum(buffer, user_key, increase)?;
                    add_to_sum(buffer, tenant_key, increase)?;
                }
            }
            Ok(())
        });
        transaction.await
    }
}
