//! Keeps a loop that retries from filling the log with one message.

/// The last thing that went wrong in one loop.
#[derive(Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    /// Logs `message`, unless it was also the last one.
    pub fn raise(&mut self, message: String) {
        if self.0.as_ref() != Some(&message) {
            tracing::warn!("{message}");
            self.0 = Some(message);
        }
    }

    /// Notes a success, so that the next failure is logged whatever it says.
    pub fn clear(&mut self) {
        self.0 = None;
    }
}
