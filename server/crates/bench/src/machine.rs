//! System measurements. Those that need Linux's /proc are `None` on other platforms.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

/// The unit of CPU times in /proc (USER_HZ), which is independent of the kernel's tick rate.
const TICKS_PER_SECOND: f64 = 100.0;
const SYNC_SAMPLES: usize = 200;
const MAX_SYNC_DURATION: Duration = Duration::from_secs(1);

pub fn describe_machine() -> Value {
    let load_average = fs::read_to_string("/proc/loadavg").ok();
    let load_average = load_average.and_then(|text| text.split(' ').next()?.parse::<f64>().ok());
    json!({"cpus": std::thread::available_parallelism().ok(), "load_before": load_average})
}

/// Whether `directory` is on a file system in memory, where a sync does nothing.
pub fn is_in_memory(directory: &Path) -> io::Result<bool> {
    const TMPFS_AND_RAMFS: [i128; 2] = [0x0102_1994, 0x8584_58f6];
    Ok(TMPFS_AND_RAMFS.contains(&rustix::fs::statfs(directory)?.f_type.into()))
}

/// Returns the CPU time of `pids`, including their terminated children.
pub fn read_cpu_seconds(pids: &[u32]) -> Option<f64> {
    let read_ticks = |pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let cpu_fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(4);
        cpu_fields.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()
    };
    Some(pids.iter().map(read_ticks).sum::<Option<f64>>()? / TICKS_PER_SECOND)
}

/// Measures wall-clock time and CPU time since `start`.
pub struct Stopwatch {
    started_at: Instant,
    pids: Vec<u32>,
    initial_cpu_seconds: Option<f64>,
}

impl Stopwatch {
    pub fn start(pids: Vec<u32>) -> Self {
        Self { started_at: Instant::now(), initial_cpu_seconds: read_cpu_seconds(&pids), pids }
    }

    pub fn elapsed_seconds(&self) -> f64 {
        self.started_at.elapsed().as_secs_f64()
    }

    pub fn elapsed_cpu_seconds(&self) -> Option<f64> {
        Some(read_cpu_seconds(&self.pids)? - self.initial_cpu_seconds?)
    }

    /// Returns the CPU usage as a percentage of one core.
    pub fn compute_cpu_percent(&self) -> Option<f64> {
        Some(round_to_decimals(100.0 * self.elapsed_cpu_seconds()? / self.elapsed_seconds(), 2))
    }
}

/// Returns the value of the line that begins with `prefix`, in the `text` of a /proc file.
fn parse_kib(text: &str, prefix: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(prefix))?;
    value.split_whitespace().next()?.parse().ok()
}

pub fn read_peak_rss_mib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(parse_kib(&status, "VmHWM:")? / 1024)
}

pub fn read_rss_mib(pids: &[u32]) -> Option<u64> {
    Some(MemoryUsage::from_pids(pids)?.rss_kib / 1024)
}

#[derive(Clone, Copy, Default)]
pub struct MemoryUsage {
    pub rss_kib: u64,
    pub pss_kib: u64,
}

impl MemoryUsage {
    pub fn from_pids(pids: &[u32]) -> Option<Self> {
        pids.iter().try_fold(Self::default(), |sum, pid| {
            let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
            Some(Self {
                rss_kib: sum.rss_kib + parse_kib(&text, "Rss:")?,
                pss_kib: sum.pss_kib + parse_kib(&text, "Pss:")?,
            })
        })
    }

    pub fn max(self, other: Self) -> Self {
        Self { rss_kib: self.rss_kib.max(other.rss_kib), pss_kib: self.pss_kib.max(other.pss_kib) }
    }
}

/// Excludes holes in preallocated files, and files deleted during the scan.
pub fn measure_directory_bytes(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let sizes = entries.filter_map(|entry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() {
            measure_directory_bytes(&entry.path())
        } else {
            metadata.len().min(metadata.blocks() * 512)
        })
    });
    sizes.sum()
}

/// Measures synced 4 KiB writes: first appends, then overwrites of the same blocks.
pub fn measure_fdatasync_latency(directory: &Path) -> io::Result<Value> {
    let (file, block): (File, [u8; 4096]) = (tempfile::tempfile_in(directory)?, rand::random());
    let (mut report, mut sample_count) = (json!({}), SYNC_SAMPLES);
    for mode in ["append", "overwrite"] {
        let (started_at, mut latencies) = (Instant::now(), Vec::new());
        while latencies.len() < sample_count && started_at.elapsed() < MAX_SYNC_DURATION {
            let write_started_at = Instant::now();
            file.write_all_at(&block, (latencies.len() * block.len()) as u64)?;
            file.sync_data()?;
            latencies.push(write_started_at.elapsed().as_secs_f64());
        }
        sample_count = latencies.len();
        report[mode] = add_percentiles(json!({"samples": sample_count}), latencies);
    }
    Ok(report)
}

/// Adds the nearest-rank p50 and p99 of `seconds` to `report`, in milliseconds.
pub fn add_percentiles(mut report: Value, mut seconds: Vec<f64>) -> Value {
    seconds.sort_by(f64::total_cmp);
    for percent in [50, 99] {
        if let Some(rank) = (seconds.len() * percent).div_ceil(100).checked_sub(1) {
            report[format!("p{percent}_ms")] = round_to_decimals(seconds[rank] * 1e3, 4).into();
        }
    }
    report
}

pub fn round_to_decimals(value: f64, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    (value * scale).round() / scale
}
