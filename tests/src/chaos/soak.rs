//! Samples the anonymous memory of the servers and workers under a steady load. The rest of their
//! RSS is mapped files, which the kernel can evict at any time, and that would hide a leak.

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::process::read_memory_kib;

/// A multiple of 4, since growth compares quarters.
pub const SAMPLE_COUNT: u32 = 20;

#[derive(Default)]
pub struct MemorySamples {
    pub interval: Duration,
    /// By process: its anonymous memory in KiB after each interval.
    anonymous_kib: BTreeMap<String, Vec<u64>>,
}

/// Returns by how many percent the peak of the last quarter exceeds that of the second. Caches fill
/// during the first.
fn calculate_growth_percent(samples: &[u64]) -> f64 {
    let peaks = Vec::from_iter(
        samples.chunks(samples.len() / 4).map(|quarter| quarter.iter().copied().fold(1, u64::max)),
    );
    100.0 * (peaks[3] as f64 / peaks[1] as f64 - 1.0)
}

impl MemorySamples {
    pub fn sample_process(&mut self, name: String, pid: u32) -> Result<()> {
        let kib =
            read_memory_kib(pid, "RssAnon").with_context(|| format!("cannot sample {name}"))?;
        self.anonymous_kib.entry(name).or_default().push(kib);
        Ok(())
    }

    pub fn check_growth(&self, max_growth_percent: f64) -> Result<()> {
        for (name, samples) in &self.anonymous_kib {
            let growth_percent = calculate_growth_percent(samples);
            ensure!(
                growth_percent <= max_growth_percent,
                "the memory of {name} grew by {growth_percent:.0}%, which is over --max-growth \
                 {max_growth_percent}\n{self}"
            );
        }
        Ok(())
    }
}

impl fmt::Display for MemorySamples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>8}", "MiB at")?;
        self.anonymous_kib.keys().try_for_each(|name| write!(f, " {name:>12}"))?;
        for index in 0..SAMPLE_COUNT {
            write!(f, "\n{:>7}s", (self.interval * (index + 1)).as_secs())?;
            for samples in self.anonymous_kib.values() {
                write!(f, " {:>12.1}", samples[index as usize] as f64 / 1024.0)?;
            }
        }
        write!(f, "\n{:>8}", "growth")?;
        let mut growths =
            self.anonymous_kib.values().map(|samples| calculate_growth_percent(samples));
        growths.try_for_each(|percent| write!(f, " {percent:>+11.1}%"))
    }
}
