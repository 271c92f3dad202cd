//! Checks the lease token in a worker's request.

use runlog_common::error::{Error, Result};
use runlog_kernel::state::call::LeaseToken;

use crate::Caller;

pub fn parse_lease(caller: &Caller, lease: &str) -> Result<LeaseToken> {
    let token = LeaseToken::parse(lease)?;
    if caller.serves_all_tenants() || token.run.tenant == caller.tenant {
        return Ok(token);
    }
    Err(Error::invalid("lease", "it belongs to another tenant"))
}
