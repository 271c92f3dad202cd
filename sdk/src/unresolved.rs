//! At-most-once tool calls whose outcome is unknown.

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;

use crate::{
    Client, Error, Items, Result, Run,
    listing::paginate,
    v1::{self, resolve_call_request::Finding},
};

impl Client {
    /// The tenant's tool calls whose outcome is unknown.
    pub fn unresolved_calls(&self) -> Items<v1::UnresolvedCall> {
        self.list_unresolved(String::new())
    }

    fn list_unresolved(&self, run_id: String) -> Items<v1::UnresolvedCall> {
        let request = v1::ListUnresolvedRequest { run_id, ..Default::default() };
        let client = self.clone();
        let calls = paginate!(self, request, calls);
        let load_arguments = move |mut call: v1::UnresolvedCall| {
            let client = client.clone();
            async move {
                client.load_arguments(&call.run_id, call.seq, &mut call.arguments).await?;
                Ok(call)
            }
        };
        calls.and_then(load_arguments).boxed()
    }
}

impl Run {
    /// The tool calls of this run and its descendants whose outcome is unknown.
    pub fn unresolved_calls(&self) -> Items<v1::UnresolvedCall> {
        self.client.list_unresolved(self.id.clone())
    }

    /// Records that an unresolved call took effect. `result` is sent to the model.
    pub async fn resolve_with_result(
        &self,
        call_id: impl Into<String>,
        result: impl Serialize,
    ) -> Result<()> {
        let result = serde_json::to_string(&result).map_err(Error::invalid_argument)?;
        self.resolve_call(call_id.into(), Finding::Result(result)).await
    }

    /// Records that an unresolved call had no effect, so a repeat of it may run.
    pub async fn resolve_with_no_effect(&self, call_id: impl Into<String>) -> Result<()> {
        self.resolve_call(call_id.into(), Finding::NoEffect(true)).await
    }

    async fn resolve_call(&self, call_id: String, finding: Finding) -> Result<()> {
        let request =
            v1::ResolveCallRequest { run_id: self.id.clone(), call_id, finding: Some(finding) };
        self.client.call_unary(request).await.map(drop)
    }
}
