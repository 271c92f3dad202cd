//! The changes to a request that a provider has been found to need.

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Adjustments {
    /// The model's maximum reply length.
    pub max_output_tokens: Option<u64>,
    /// An output limit that leaves enough of the context window for the current prompt only.
    pub remaining_output_tokens: Option<u64>,
    /// Gemini needs a signature on calls that another model made.
    pub adds_thought_signatures: bool,
    /// DeepSeek and Moonshot need `reasoning_content` on messages that another model wrote.
    pub adds_reasoning_content: bool,
    pub sends_one_system_message: bool,
    pub omits_stream_options: bool,
    pub omits_result_images: bool,
}

impl Adjustments {
    /// Keeps only the adjustments that also apply to later prompts for the same model.
    pub fn into_persistent(self) -> Self {
        Self { remaining_output_tokens: None, ..self }
    }
}
