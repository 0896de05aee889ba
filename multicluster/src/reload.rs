//! A value that is reloaded when its files change, such as a renewed certificate.

use parking_lot::Mutex;
use std::{fmt::Display, path::PathBuf, time::Duration};
use tokio::time::Instant;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

type LoadFn<T> = dyn Fn() -> Result<T, Box<dyn Display>> + Send + Sync;

pub struct Reloading<T> {
    files: Vec<PathBuf>,
    load: Box<LoadFn<T>>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: T,
    contents: Vec<Option<Vec<u8>>>,
    polled_at: Instant,
}

fn read_contents(files: &[PathBuf]) -> Vec<Option<Vec<u8>>> {
    files.iter().map(|file| std::fs::read(file).ok()).collect()
}

impl<T: Clone> Reloading<T> {
    /// `load` must read `files` itself. It is called now, and again whenever their contents change.
    pub fn new<E: Display + 'static>(
        files: Vec<PathBuf>,
        load: impl Fn() -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<Self, E> {
        let state = Mutex::new(State { contents: read_contents(&files), value: load()?, polled_at: Instant::now() });
        Ok(Self { files, load: Box::new(move || load().map_err(|error| Box::new(error) as Box<dyn Display>)), state })
    }

    /// Returns the last value that loaded successfully. Files are replaced one at a time, so they can be briefly
    /// inconsistent.
    pub fn get_current(&self) -> T {
        let mut state = self.state.lock();
        if state.polled_at.elapsed() >= POLL_INTERVAL {
            state.polled_at = Instant::now();
            let new_contents = read_contents(&self.files);
            if new_contents != state.contents {
                state.contents = new_contents;
                match (self.load)() {
                    Ok(value) => state.value = value,
                    Err(cause) => {
                        tracing::warn!(files = ?self.files, cause = cause.to_string(), "keeping the earlier certificate")
                    }
                }
            }
        }
        state.value.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_changed_file_is_reloaded_and_an_invalid_one_is_ignored() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("number");
        std::fs::write(&file, "1").unwrap();
        let file_clone = file.clone();
        let number =
            Reloading::new(vec![file.clone()], move || std::fs::read_to_string(&file_clone).unwrap().parse::<u8>());
        let number = number.unwrap();
        for (content, expected) in [("2", 2), ("half", 2), ("3", 3)] {
            std::fs::write(&file, content).unwrap();
            tokio::time::advance(POLL_INTERVAL).await;
            assert_eq!(number.get_current(), expected);
        }
    }
}
