//! One memory limit for the large payloads that are in flight in a server process.
//!
//! Payloads of unknown length reserve memory as they grow, so all of them could be waiting for
//! more. To prevent that deadlock, one payload of each [`Stage`] at a time may exceed the limit.
//! A stage never waits for an earlier one.

use std::sync::{Arc, Weak};

use runlog_proto::limits::{MAX_INLINE_BYTES, MAX_PAYLOAD_BYTES};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

pub const LIMIT_BYTES: usize = 2 * MAX_PAYLOAD_BYTES;

#[derive(Clone, Copy)]
pub enum Stage {
    /// What a built-in executor has downloaded for its task, and a model call's transcript.
    TaskInput,
    /// What a command, an MCP server or a provider has returned.
    TaskOutput,
    Upload,
    /// An upload that has been read back, until its request commits.
    Commit,
    Download,
}

const STAGE_COUNT: usize = Stage::Download as usize + 1;

struct Pool {
    bytes: Semaphore,
    exemptions: [Semaphore; STAGE_COUNT],
}

impl Pool {
    const fn new() -> Self {
        let exemptions = [const { Semaphore::const_new(1) }; STAGE_COUNT];
        Self { bytes: Semaphore::const_new(LIMIT_BYTES), exemptions }
    }
}

static POOL: Pool = Pool::new();

/// Memory that is released when this is dropped.
pub struct Reservation {
    pool: &'static Pool,
    stage: Stage,
    size: usize,
    permit: Option<SemaphorePermit<'static>>,
    exemption: Option<SemaphorePermit<'static>>,
}

impl Reservation {
    pub fn new(stage: Stage) -> Self {
        Self { pool: &POOL, stage, size: 0, permit: None, exemption: None }
    }

    /// A payload that fits in one message never waits. An upload has no such allowance, since
    /// nothing else limits the number of concurrent uploads.
    fn count_required_permits(&self) -> usize {
        let allowance = if matches!(self.stage, Stage::Upload) { 0 } else { MAX_INLINE_BYTES };
        self.size.saturating_sub(allowance)
    }

    fn count_missing_permits(&self) -> u32 {
        let acquired_count = self.permit.as_ref().map_or(0, SemaphorePermit::num_permits);
        self.count_required_permits().saturating_sub(acquired_count).min(LIMIT_BYTES + 1) as u32
    }

    fn add_permit(&mut self, permit: SemaphorePermit<'static>) {
        match &mut self.permit {
            Some(existing_permit) => existing_permit.merge(permit),
            None => self.permit = Some(permit),
        }
    }

    /// Waits until `bytes` more are reserved.
    pub async fn grow(&mut self, bytes: usize) {
        if self.try_grow(bytes) {
            return;
        }
        let pool = self.pool;
        tokio::select! {
            biased;
            Ok(permit) = pool.bytes.acquire_many(self.count_missing_permits()) => self.add_permit(permit),
            Ok(permit) = pool.exemptions[self.stage as usize].acquire() => self.exemption = Some(permit),
        }
    }

    /// Adds `bytes` to the size, and returns whether all of that is reserved.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        self.size += bytes;
        let missing_count = self.count_missing_permits();
        if missing_count == 0 {
            self.exemption = None;
        } else if let Ok(permit) = self.pool.bytes.try_acquire_many(missing_count) {
            self.add_permit(permit);
            self.exemption = None;
        } else if self.exemption.is_none() {
            self.exemption = self.pool.exemptions[self.stage as usize].try_acquire().ok();
            return self.exemption.is_some();
        }
        true
    }

    pub fn shrink(&mut self, bytes: usize) {
        self.size = self.size.saturating_sub(bytes);
        let required_count = self.count_required_permits();
        if let Some(permit) = &mut self.permit {
            drop(permit.split(permit.num_permits().saturating_sub(required_count)));
        }
        self.try_grow(0);
    }
}

struct TaskMemory {
    input: Mutex<Reservation>,
    output: Mutex<Reservation>,
}

tokio::task_local! {
    static TASK_MEMORY: Arc<TaskMemory>;
}

/// Runs a worker's task, and holds what it reserves until it ends, after its result's upload.
pub async fn run_with_limit<T>(task: impl Future<Output = T>) -> T {
    let [input, output] = [Stage::TaskInput, Stage::TaskOutput].map(Reservation::new);
    TASK_MEMORY.scope(TaskMemory { input: input.into(), output: output.into() }.into(), task).await
}

/// Waits until the current task may hold `bytes` more of its result.
pub async fn reserve_output(bytes: usize) {
    if let Ok(memory) = TASK_MEMORY.try_with(Arc::clone) {
        memory.output.lock().await.grow(bytes).await;
    }
}

/// The memory for a task's result, which another Tokio task can reserve as it reads that result.
#[derive(Clone)]
pub struct OutputMemory(Weak<TaskMemory>);

impl OutputMemory {
    pub fn from_current_task() -> Self {
        Self(TASK_MEMORY.try_with(Arc::downgrade).unwrap_or_default())
    }

    /// Waits until the task may hold `bytes` of its result in total.
    pub async fn grow_to(&self, bytes: usize) {
        if let Some(memory) = self.0.upgrade() {
            let mut reservation = memory.output.lock().await;
            let missing_bytes = bytes.saturating_sub(reservation.size);
            reservation.grow(missing_bytes).await;
        }
    }
}

/// Waits until the current task may hold `bytes` more of its input.
pub(crate) async fn grow_input(bytes: usize) {
    if let Ok(memory) = TASK_MEMORY.try_with(Arc::clone) {
        memory.input.lock().await.grow(bytes).await;
    }
}

/// Waits until the current task may hold `bytes` of input, instead of what it has reserved so far.
pub(crate) async fn resize_input(bytes: usize) {
    if let Ok(memory) = TASK_MEMORY.try_with(Arc::clone) {
        let mut reservation = memory.input.lock().await;
        let size = reservation.size;
        match bytes.checked_sub(size) {
            Some(missing_bytes) => reservation.grow(missing_bytes).await,
            None => reservation.shrink(size - bytes),
        }
    }
}

/// Runs `download` once `MAX_PAYLOAD_BYTES` are reserved for the current task. Waiting in the
/// middle of a download would stall the other streams of its connection.
pub(crate) async fn reserve_input<E>(
    download: impl Future<Output = Result<String, E>>,
) -> Result<String, E> {
    let Ok(memory) = TASK_MEMORY.try_with(Arc::clone) else { return download.await };
    let mut reservation = memory.input.lock().await;
    reservation.grow(MAX_PAYLOAD_BYTES).await;
    let text = download.await;
    reservation.shrink(MAX_PAYLOAD_BYTES.saturating_sub(text.as_ref().map_or(0, String::len)));
    text
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::{FutureExt, future::join_all};

    use super::*;

    #[tokio::test]
    async fn s10_growing_payloads_stay_within_the_limit_and_all_finish() {
        static POOL: Pool = Pool::new();
        let create_reservation = |stage| Reservation { pool: &POOL, ..Reservation::new(stage) };
        let (total_bytes, peak_bytes) = (Cell::new(0), Cell::new(0));
        let produce_output = async |_| {
            let mut output = create_reservation(Stage::TaskOutput);
            for _ in 0..50 {
                output.grow(MAX_INLINE_BYTES).await;
                total_bytes.set(total_bytes.get() + MAX_INLINE_BYTES);
                peak_bytes.set(peak_bytes.get().max(total_bytes.get()));
                tokio::task::yield_now().await;
            }
            // A later stage proceeds although this one has used up the limit.
            create_reservation(Stage::Upload).grow(output.size).await;
            total_bytes.set(total_bytes.get() - output.size);
        };
        join_all((0..64).map(produce_output)).await;
        assert!(
            (LIMIT_BYTES..=LIMIT_BYTES + (64 + 50) * MAX_INLINE_BYTES).contains(&peak_bytes.get())
        );
        assert_eq!(POOL.bytes.available_permits(), LIMIT_BYTES);
    }

    #[tokio::test]
    async fn a_task_holds_its_resized_input_until_it_ends() {
        let count_reserved_mib = || (LIMIT_BYTES - POOL.bytes.available_permits()) >> 20;
        let task = async {
            grow_input(9 << 20).await;
            let mut reserved_mib = vec![count_reserved_mib()];
            for size_mib in [5, 21] {
                resize_input(size_mib << 20).await;
                reserved_mib.push(count_reserved_mib());
            }
            reserved_mib
        };
        assert_eq!(run_with_limit(task).await, [8, 4, 20]);
        assert_eq!(count_reserved_mib(), 0);
    }

    #[tokio::test]
    async fn only_a_large_payload_waits_and_shrinking_releases_memory() {
        static POOL: Pool = Pool::new();
        let create_reservation =
            || Reservation { pool: &POOL, ..Reservation::new(Stage::TaskInput) };
        let mut reservations = [(); 3].map(|()| create_reservation());
        assert!(reservations.iter_mut().all(|reservation| reservation.try_grow(MAX_PAYLOAD_BYTES)));
        assert!(create_reservation().grow(MAX_INLINE_BYTES).now_or_never().is_some());
        assert!(create_reservation().grow(MAX_PAYLOAD_BYTES).now_or_never().is_none());
        reservations[2].shrink(MAX_PAYLOAD_BYTES - 2 * MAX_INLINE_BYTES);
        assert!(create_reservation().grow(MAX_PAYLOAD_BYTES).now_or_never().is_some());
    }
}
