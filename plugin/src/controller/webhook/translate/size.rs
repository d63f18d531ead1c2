//! The size of a whole card. A budget is fixed before its pod is placed, so all cards that it may get must agree.

use gpuslice_api::Bytes;

/// Cards of one size differ a little by what their drivers reserve. This allows one part in so many.
const TOLERANCE: u64 = 20;

/// The smallest of the cards that the pod may get, or why there is no one size.
pub fn whole(sizes: impl Iterator<Item = Bytes> + Clone) -> Result<Bytes, String> {
    match (sizes.clone().min(), sizes.max()) {
        (Some(least), Some(most)) if (most - least).times(TOLERANCE) <= least => Ok(least),
        (Some(least), Some(most)) => Err(format!(
            "the cards that the pod may get have from {least} to {most}; choose some with a nodeSelector or \
             gpuslice.io/card-models, or set the chart's translate.cardSize"
        )),
        _ => Err(
            "no card that the pod may get is up, so its size is unknown; set the chart's translate.cardSize"
                .into(),
        ),
    }
}
