//! List operations, as streams that fetch pages on demand.

use futures::{StreamExt, TryStreamExt};
use runlog_proto::UnaryRequest;

use crate::{
    Client, Items, Result, Run,
    client::rpc,
    streams::{resolve_claims, stream_batches},
    v1,
};

/// Streams the items of a list RPC that is paginated by `page_token`.
macro_rules! paginate {
    ($client:expr, $request:expr, $items:ident) => {
        $client.stream_pages($request, |request, page| {
            request.page_token = page.next_page_token;
            (page.$items, !request.page_token.is_empty())
        })
    };
}
pub(crate) use paginate;

impl Client {
    /// The runs that match `filter`, newest first.
    pub fn runs(&self, filter: v1::ListRunsRequest) -> Items<v1::Run> {
        paginate!(self, filter, runs)
    }

    /// The sessions that match `filter`, newest first.
    pub fn sessions(&self, filter: v1::ListSessionsRequest) -> Items<v1::Session> {
        paginate!(self, filter, sessions)
    }

    /// The tenant's tool calls that wait for approval, oldest first.
    pub fn approvals(&self) -> Items<v1::Approval> {
        self.list_approvals(String::new(), true)
    }

    /// The names of the stored agents.
    pub fn agents(&self) -> Items<String> {
        paginate!(self, v1::ListAgentsRequest::default(), names)
    }

    /// The tenant's tools, with their source, policy and availability.
    pub fn tools(&self) -> Items<v1::ToolInfo> {
        paginate!(self, v1::ListToolsRequest::default(), tools)
    }

    /// The spend of each group that `query` selects.
    pub fn usage(&self, query: v1::ListUsageRequest) -> Items<v1::UsageRow> {
        paginate!(self, query, rows)
    }

    /// The outcomes and the latency of each group of ended runs that `query` selects.
    pub fn outcomes(&self, query: v1::ListOutcomesRequest) -> Items<v1::OutcomeRow> {
        paginate!(self, query, rows)
    }

    /// The rate limits, with their use in the last minute.
    pub async fn rate_limits(&self) -> Result<Vec<v1::RateLimit>> {
        Ok(self.call_unary(v1::ListRateLimitsRequest {}).await?.limits)
    }

    /// The tenants that have runs.
    pub fn tenants(&self) -> Items<String> {
        paginate!(self, v1::ListTenantsRequest::default(), tenants)
    }

    /// The consumer groups, with their backlogs.
    pub async fn groups(&self) -> Result<Vec<v1::Group>> {
        Ok(self.call_unary(v1::ListGroupsRequest {}).await?.groups)
    }

    /// The deliveries that `group` no longer retries.
    pub fn parked(&self, group: impl Into<String>) -> Items<v1::Parked> {
        let request = v1::ListParkedRequest { group: group.into(), ..Default::default() };
        paginate!(self, request, parked)
    }

    /// Checks the store against the logs, and streams the progress.
    pub async fn verify(&self) -> Result<Items<v1::VerifyResponse>> {
        Ok(self.call(v1::VerifyRequest {}, rpc!(verify)).await?.err_into().boxed())
    }

    fn list_approvals(&self, run_id: String, include_descendants: bool) -> Items<v1::Approval> {
        let request =
            v1::ListApprovalsRequest { run_id, include_descendants, ..Default::default() };
        let client = self.clone();
        let approvals = paginate!(self, request, approvals);
        let load_arguments = move |mut approval: v1::Approval| {
            let client = client.clone();
            async move {
                client
                    .load_arguments(&approval.run_id, approval.seq, &mut approval.arguments)
                    .await?;
                Ok(approval)
            }
        };
        approvals.and_then(load_arguments).boxed()
    }

    /// `advance_request` updates a request for the next page, and returns the page's items and
    /// whether more follow.
    pub(crate) fn stream_pages<R, T>(
        &self,
        first_request: R,
        advance_request: fn(&mut R, R::Response) -> (Vec<T>, bool),
    ) -> Items<T>
    where
        R: UnaryRequest + Clone + 'static,
        T: Send + 'static,
    {
        stream_batches(Some((self.clone(), first_request)), move |next_state| async move {
            let Some((client, mut request)) = next_state else { return Ok(None) };
            let page = client.call_unary(request.clone()).await?;
            let (items, has_more) = advance_request(&mut request, page);
            Ok(Some((items, has_more.then_some((client, request)))))
        })
    }
}

impl Run {
    /// Streams the log from `from_seq` to its current end.
    pub fn history(&self, from_seq: u64) -> Items<v1::Event> {
        self.read(from_seq, &[])
    }

    /// This run's tool calls that wait for approval, oldest first. A session's include those of its
    /// turns.
    pub fn approvals(&self) -> Items<v1::Approval> {
        self.client.list_approvals(self.id.clone(), false)
    }

    /// As [`approvals`](Self::approvals), with those of every descendant.
    pub fn tree_approvals(&self) -> Items<v1::Approval> {
        self.client.list_approvals(self.id.clone(), true)
    }

    /// As [`history`](Self::history), with only the types that match one of the patterns `types`.
    pub fn read(&self, from_seq: u64, types: &[&str]) -> Items<v1::Event> {
        let types = types.iter().map(ToString::to_string).collect();
        let first_request =
            v1::ReadEventsRequest { run_id: self.id.clone(), from_seq, max_bytes: 0, types };
        let events = self.client.stream_pages(first_request, |request, page| {
            request.from_seq = page.next_seq;
            (page.events, page.more)
        });
        resolve_claims(self.client.clone(), events)
    }
}
