//! Calculates the cost of a model reply and the rates that applied.

use runlog_agent::{ModelSettings, Prices, TierOptions};
use runlog_common::error::Result;
use runlog_proto::{
    Money, Rates,
    model::{ModelRequest, ModelResponse, Usage},
};

use crate::step::run::Run;

/// Workers report the iterations, and each iteration with a different model requires a price
/// catalog lookup.
const MAX_ITEMIZED_ITERATIONS: usize = 16;

#[derive(Default)]
pub struct Charge {
    /// `None` for a model without prices.
    pub cost: Option<Money>,
    /// One entry per sampling iteration of the provider.
    pub rates: Vec<Rates>,
}

impl Run<'_, '_> {
    /// `read_request` is called only if the rates depend on an option that was not reported.
    pub fn calculate_charge(
        &mut self,
        settings: &ModelSettings,
        response: &ModelResponse,
        read_request: impl FnOnce(&mut Self) -> Result<ModelRequest>,
    ) -> Result<Charge> {
        let (now, billing) = (self.transition.now, &response.billing);
        let Some(prices) = settings.get_prices(now) else {
            return Ok(Charge { cost: billing.reported_cost, rates: Vec::new() });
        };
        let mut options = TierOptions::default();
        if prices.needs_requested_options(billing) {
            let request = read_request(self)?;
            options = self.get_sent_params(settings, &request).get_tier_options();
        }
        let options = options.with_reported(billing);
        let (mut cost, mut rates) = (Money::default(), Vec::new());
        let mut add_usage = |prices: &Prices, usage: &Usage| {
            let selected_rates = prices.select_rates(&options, usage.prompt_tokens);
            cost = cost.saturating_add(selected_rates.calculate_cost(usage));
            rates.push(selected_rates);
        };
        if (1..=MAX_ITEMIZED_ITERATIONS).contains(&billing.iterations.len()) {
            for iteration in &billing.iterations {
                let other_model = iteration.model.as_ref().filter(|name| **name != settings.name);
                let other_model =
                    other_model.and_then(|name| settings.get_sibling_prices(name, now));
                add_usage(other_model.as_ref().unwrap_or(&prices), &iteration.usage);
            }
        } else {
            add_usage(&prices, &response.usage);
        }
        Ok(match billing.reported_cost {
            Some(reported_cost) if reported_cost != cost => {
                Charge { cost: Some(reported_cost), rates: Vec::new() }
            }
            _ => Charge { cost: Some(cost), rates },
        })
    }
}
