//! `Subscribe`: a group with one reader, whose feed is in commit order, and which expires if it is
//! not read.

use std::sync::Arc;

use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use futures::{StreamExt, stream};
use runlog_common::{
    Millis,
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::{KeyRange, VERSIONSTAMP_BYTES},
};
use runlog_kernel::state::{
    TransactionBuffer,
    group::{FeedEntry, Group, Subscription},
    index::ScheduledJob,
    keys::{GroupKey, RunKey},
    log,
    run_record::RunRecord,
};
use runlog_proto::{
    limits::{KEEP_ALIVE, MAX_INLINE_BYTES},
    v1,
};
use tokio::time::{Instant, timeout_at};

use super::{groups, input};
use crate::{Caller, Engine, ResponseStream};

const DEFAULT_TTL_MS: u64 = 600_000;
const TTL_RANGE_MS: std::ops::RangeInclusive<u64> = 1_000..=86_400_000;
const PAGE_SIZE: usize = 128;

struct SubscriptionReader {
    engine: Arc<Engine>,
    group: GroupKey,
    /// The versionstamp of the last entry that was sent, or empty.
    versionstamp: Bytes,
    renew_at: Millis,
}

fn build_expired_error() -> Error {
    let message = "the subscription has expired, and events may have been missed: subscribe again";
    Error::Rejected(ErrorReason::SubscriptionExpired, message.into())
}

impl Engine {
    pub async fn subscribe(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::SubscribeRequest,
    ) -> Result<ResponseStream<v1::SubscribeResponse>> {
        let (id, versionstamp) = match request.cursor.as_str() {
            "" => (self.create_subscription(caller, request.clone()).await?, Bytes::new()),
            cursor => {
                let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor).unwrap_or_default();
                let parts = bytes.split_first_chunk().filter(|(_, versionstamp)| {
                    [0, VERSIONSTAMP_BYTES].contains(&versionstamp.len())
                });
                let (id, versionstamp) = parts.ok_or_else(|| {
                    Error::invalid("cursor", "not a cursor that a server returned")
                })?;
                (u64::from_be_bytes(*id), Bytes::copy_from_slice(versionstamp))
            }
        };
        let group = GroupKey { tenant: caller.tenant.clone(), id };
        let transaction = self.db.run_transaction(|buffer| {
            let subscription = buffer.read::<Subscription>(&group.subscription_key())?;
            Ok((Group::load_all(buffer, &caller.tenant)?, subscription))
        });
        let (all_groups, subscription) = transaction.await?;
        let stored_group =
            all_groups.iter().find(|group| group.id == id && group.user == caller.user);
        let (stored_group, subscription) =
            stored_group.zip(subscription).ok_or_else(build_expired_error)?;
        if !request.types.is_empty() && request.types != stored_group.patterns
            || request.ttl_ms != 0
                && request.ttl_ms.max(*TTL_RANGE_MS.start()) != subscription.ttl_ms
        {
            return Err(Error::invalid(
                "cursor",
                "its subscription has other `types` or another `ttl_ms`",
            ));
        }
        let mut reader =
            SubscriptionReader { engine: self.clone(), group, versionstamp, renew_at: 0 };
        reader.renew_subscription().await?;
        let first_response = reader.build_response(Vec::new());
        let later_responses = stream::try_unfold(reader, |mut reader| async move {
            let events = reader.engine.clone().run_until_drain(reader.wait_for_events()).await?;
            Ok(Some((reader.build_response(events), reader)))
        });
        Ok(stream::once(async { Ok(first_response) }).chain(later_responses).boxed())
    }

    async fn create_subscription(
        &self,
        caller: &Caller,
        request: v1::SubscribeRequest,
    ) -> Result<u64> {
        input::check_patterns(&request.types)?;
        let ttl_ms = match request.ttl_ms {
            0 => DEFAULT_TTL_MS,
            ttl_ms if ttl_ms <= *TTL_RANGE_MS.end() => ttl_ms.max(*TTL_RANGE_MS.start()),
            ttl_ms => {
                let message = format!("{ttl_ms} is over the limit of {}", TTL_RANGE_MS.end());
                return Err(Error::invalid("ttl_ms", message));
            }
        };
        let key = GroupKey { tenant: caller.tenant.clone(), id: self.generate_random_u64() };
        let group = [Group {
            receives_signals: false,
            id: key.id,
            name: String::new(),
            patterns: request.types,
            max_attempts: 0,
            lease_ttl_ms: 0,
            timeout_ms: 0,
            user: caller.user.clone(),
        }];
        let (now, expires_at) = (self.now(), self.now() + ttl_ms);
        let transaction = self.db.run_transaction(|buffer| {
            buffer.write(
                key.subscription_key(),
                &Subscription {
                    ttl_ms,
                    expires_at,
                    trimmed_through: Bytes::new(),
                    checkpoint: (now, Bytes::new()),
                },
            );
            self.schedule_expiry(buffer, &key, expires_at);
            groups::register_groups(buffer, &key.tenant, &group)
        });
        transaction.await?;
        self.scheduler.schedule_poll(expires_at);
        Ok(key.id)
    }

    fn schedule_expiry(&self, buffer: &mut TransactionBuffer, key: &GroupKey, due_at: Millis) {
        self.schedule_job(buffer, due_at, &ScheduledJob::ExpireSubscription(key.clone()));
    }

    pub(crate) fn expire_subscription(
        &self,
        buffer: &mut TransactionBuffer,
        key: &GroupKey,
        now: Millis,
    ) -> Result<()> {
        match buffer.read::<Subscription>(&key.subscription_key())? {
            Some(subscription) if subscription.expires_at > now => {
                self.schedule_expiry(buffer, key, subscription.expires_at)
            }
            _ => {
                groups::unregister_group(buffer, key)?;
                buffer.clear_range(key.key_range());
            }
        }
        Ok(())
    }
}

impl SubscriptionReader {
    fn build_response(&self, events: Vec<v1::Event>) -> v1::SubscribeResponse {
        let cursor = BASE64_URL_SAFE_NO_PAD
            .encode([&self.group.id.to_be_bytes()[..], &self.versionstamp].concat());
        v1::SubscribeResponse { events, cursor }
    }

    /// The feed's key range after `versionstamp`. A versionstamp may start with any byte, so this
    /// is not a tuple range.
    fn build_range_after(&self, versionstamp: &[u8]) -> KeyRange {
        let feed = self.group.feed_prefix();
        KeyRange { begin: feed.clone(), end: self.group.feed_end_key() }
            .with_start_after(&[&feed[..], versionstamp].concat())
    }

    fn load_subscription(&self, buffer: &mut TransactionBuffer) -> Result<Subscription> {
        let subscription = buffer.read::<Subscription>(&self.group.subscription_key())?;
        subscription
            .filter(|subscription| subscription.trimmed_through <= self.versionstamp)
            .ok_or_else(build_expired_error)
    }

    /// Extends the subscription's expiry, and deletes the entries that were sent more than `ttl_ms`
    /// ago.
    async fn renew_subscription(&mut self) -> Result<()> {
        let now = self.engine.now();
        let transaction = self.engine.db.run_transaction(|buffer| {
            let mut subscription = self.load_subscription(buffer)?;
            subscription.expires_at = now + subscription.ttl_ms;
            if subscription.checkpoint.0 + subscription.ttl_ms <= now {
                let (_, sent_versionstamp) = std::mem::replace(
                    &mut subscription.checkpoint,
                    (now, self.versionstamp.clone()),
                );
                let sent_versionstamp = sent_versionstamp.min(self.versionstamp.clone());
                let (begin, end) = (
                    self.build_range_after(&subscription.trimmed_through).begin,
                    self.build_range_after(&sent_versionstamp).begin,
                );
                if begin < end {
                    buffer.clear_range(KeyRange { begin, end });
                    subscription.trimmed_through = sent_versionstamp;
                }
            }
            buffer.write(self.group.subscription_key(), &subscription);
            Ok(subscription.ttl_ms)
        });
        self.renew_at = now + transaction.await? / 4;
        Ok(())
    }

    /// Waits for the next events. Returns an empty list after an idle timeout.
    async fn wait_for_events(&mut self) -> Result<Vec<v1::Event>> {
        let (idle_deadline, notification_key) =
            (Instant::now() + KEEP_ALIVE / 2, self.group.feed_notification_key());
        loop {
            if self.engine.now() >= self.renew_at {
                self.renew_subscription().await?;
            }
            let transaction = self.engine.db.run_transaction(|buffer| {
                Ok((buffer.get(&notification_key), self.read_page(buffer)?))
            });
            match transaction.await? {
                (_, Some((events, versionstamp))) => {
                    self.versionstamp = versionstamp;
                    return Ok(events);
                }
                (version, None) => {
                    if timeout_at(
                        idle_deadline,
                        self.engine.db.store.wait_for_change(&notification_key, version.as_ref()),
                    )
                    .await
                    .is_err()
                    {
                        return Ok(Vec::new());
                    }
                }
            }
        }
    }

    /// Reads the events of the next entries, and the versionstamp of the last.
    fn read_page(&self, buffer: &mut TransactionBuffer) -> Result<Option<(Vec<v1::Event>, Bytes)>> {
        let rows = buffer.scan(&self.build_range_after(&self.versionstamp), PAGE_SIZE);
        self.load_subscription(buffer)?;
        let (mut events, mut versionstamp, mut remaining_bytes) =
            (Vec::new(), None, MAX_INLINE_BYTES);
        for (key, value) in rows {
            let entry: FeedEntry = decode(&value)?;
            let run = RunKey::new(self.group.tenant.clone(), entry.run_id);
            let stored_event = log::read_event(buffer, &run, entry.seq);
            // Skip the entries of deleted runs, whose events no longer exist.
            if let Some(record) = RunRecord::find(buffer, &run)?
                .filter(|record| record.incarnation == entry.incarnation)
            {
                events.push(stored_event.and_then(|stored_event| {
                    self.engine.convert_events(
                        buffer,
                        (&run, &record),
                        [stored_event],
                        &mut remaining_bytes,
                    )
                }));
            }
            versionstamp = Some(key.slice(key.len() - VERSIONSTAMP_BYTES..));
            if remaining_bytes == 0 {
                break;
            }
        }
        let events = events.into_iter().collect::<Result<Vec<_>>>()?.concat();
        Ok(versionstamp.map(|versionstamp| (events, versionstamp)))
    }
}
