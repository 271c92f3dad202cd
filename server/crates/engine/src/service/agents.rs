//! RPCs that store, get and list named agents.

use runlog_agent::{AgentFile, NO_DEFINITION};
use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
    names,
};
use runlog_kernel::state::{keys, run_record::RunRecord};
use runlog_proto::v1;

use crate::{
    Caller, Engine,
    definitions::cache::{self, HashedAgentFile},
};

const PAGE_SIZE: usize = 500;

fn build_agent_message(file: &AgentFile) -> Option<v1::Agent> {
    Some(v1::Agent { name: file.name.clone(), definition: file.json.clone() })
}

impl Engine {
    pub async fn put_agent(
        &self,
        caller: &Caller,
        request: v1::PutAgentRequest,
    ) -> Result<v1::PutAgentResponse> {
        let agent = HashedAgentFile::parse(&request.definition)?;
        let (tenant, name) = (&caller.tenant, &agent.file.name);
        if self
            .config()
            .agent_files
            .get(name)
            .is_some_and(|configured_agent| configured_agent.hash != agent.hash)
        {
            return Err(Error::invalid(
                "name",
                format_args!("{name:?} is defined by the server's runlog.yaml"),
            ));
        }
        let transaction = self.db.run_transaction(|buffer| {
            self.check_agent_references(buffer, tenant, &agent.file)?;
            cache::write_definition_text(buffer, tenant, &agent.hash, &agent.file.json);
            buffer.write(keys::extend(&keys::agents_prefix(tenant), name), &agent.hash);
            Ok(())
        });
        transaction.await?;
        Ok(v1::PutAgentResponse { agent: build_agent_message(&agent.file) })
    }

    pub async fn get_agent(
        &self,
        caller: &Caller,
        request: v1::GetAgentRequest,
    ) -> Result<v1::GetAgentResponse> {
        let transaction = self
            .db
            .run_transaction(|buffer| self.load_agent(buffer, &caller.tenant, &request.name));
        Ok(v1::GetAgentResponse { agent: build_agent_message(&transaction.await?.file) })
    }

    pub async fn get_run_agent(
        &self,
        caller: &Caller,
        request: v1::GetRunAgentRequest,
    ) -> Result<v1::GetRunAgentResponse> {
        let run = caller.build_run_key(&request.run_id)?;
        let transaction = self.db.run_transaction(|buffer| {
            let record = RunRecord::load(buffer, &run)?;
            if record.is_erased || record.definition_hash == NO_DEFINITION {
                return Ok(v1::GetRunAgentResponse::default());
            }
            let definition = self.definitions.load(buffer, &run.tenant, &record.definition_hash)?;
            let model = definition.resolved.model.clone().unwrap_or_default();
            Ok(v1::GetRunAgentResponse { agent: build_agent_message(&definition.file), model })
        });
        transaction.await
    }

    pub async fn list_agents(
        &self,
        caller: &Caller,
        request: v1::ListAgentsRequest,
    ) -> Result<v1::ListAgentsResponse> {
        let (prefix, page_token) = (keys::agents_prefix(&caller.tenant), request.page_token);
        names::check_label("page_token", &page_token)?;
        let mut range =
            KeyRange::from_prefix(&prefix).with_start_after(&keys::extend(&prefix, &page_token));
        let rows = self.db.read_page(&mut range, PAGE_SIZE).await?;
        let mut names = rows
            .iter()
            .map(|(key, _)| keys::unpack_suffix(&range, key))
            .collect::<Result<Vec<String>>>()?;
        names.extend(self.config().agent_files.keys().filter(|name| **name > page_token).cloned());
        names.sort_unstable();
        names.dedup();
        names.truncate(PAGE_SIZE);
        let next_page_token = names.get(PAGE_SIZE - 1).cloned().unwrap_or_default();
        Ok(v1::ListAgentsResponse { names, next_page_token })
    }
}
