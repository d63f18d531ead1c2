//! The protocol's calls.

use std::path::PathBuf;
use std::sync::Mutex;

use gpuslice_api::{DataType, TensorSpec};
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};

use super::link::Link;
use super::protocol::grpc_inference_service_server::GrpcInferenceService;
use super::protocol::{
    Answer, Config, ConfigInput, ConfigOutput, ConfigReply, Metadata, ModelName, Nothing, Reply, Server,
    Tensor,
};
use super::request::{Call, Encoded};
use super::tensors;
use crate::messages::Held;
use crate::status;

/// The most calls in progress, and the most links that are kept between calls.
const MAX_CALLS: usize = 1024;
const IDLE_LINKS: usize = 64;
/// A model has one version.
const VERSION: &str = "1";
const PLATFORM: &str = "gpuslice";

type Answered<T> = Result<Response<T>, Status>;

pub struct Service {
    socket: PathBuf,
    idle: Mutex<Vec<Link>>,
    room: Semaphore,
}

impl Service {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, idle: Mutex::default(), room: Semaphore::new(MAX_CALLS) }
    }

    /// A link that `work` does not give back is closed, which withdraws its call.
    async fn with_link<T>(
        &self,
        work: impl AsyncFnOnce(&mut Link) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let full = |_| {
            Status::resource_exhausted(format!("{MAX_CALLS} calls are in progress, the limit; try again"))
        };
        let _place = self.room.try_acquire().map_err(full)?;
        let idle = self.idle.lock().ok().and_then(|mut idle| idle.pop());
        let mut link = idle.map_or_else(|| Link::connect(&self.socket), Ok)?;
        let result = work(&mut link).await?;
        if let Some(mut idle) =
            self.idle.lock().ok().filter(|idle| idle.len() < IDLE_LINKS && link.is_worth_keeping())
        {
            idle.push(link);
        }
        Ok(result)
    }

    /// Ready means that no model is loading or has failed.
    pub async fn is_ready(&self) -> bool {
        let socket = self.socket.clone();
        let status = tokio::task::spawn_blocking(move || status::Status::ask(&socket)).await;
        matches!(status, Ok(Ok(status)) if status.models.iter().all(|model| model.state == "ready"))
    }

    pub async fn find(&self, name: String, version: &str) -> Result<Held, Status> {
        if !["", VERSION].contains(&version) {
            return Err(Status::not_found(format!(
                "a model has only the version {VERSION}, and not {version:.20?}"
            )));
        }
        self.with_link(async move |link| link.find(&name).await).await
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Service {
    async fn server_live(&self, _: Request<Nothing>) -> Answered<Answer> {
        Ok(Answer { yes: true }.into())
    }

    async fn server_ready(&self, _: Request<Nothing>) -> Answered<Answer> {
        Ok(Answer { yes: self.is_ready().await }.into())
    }

    async fn server_metadata(&self, _: Request<Nothing>) -> Answered<Server> {
        let extensions = vec!["model_configuration".into()];
        Ok(Server { name: PLATFORM.into(), version: env!("CARGO_PKG_VERSION").into(), extensions }.into())
    }

    async fn model_ready(&self, request: Request<ModelName>) -> Answered<Answer> {
        let ModelName { name, version } = request.into_inner();
        Ok(Answer { yes: self.find(name, &version).await.is_ok_and(|model| model.ready) }.into())
    }

    async fn model_metadata(&self, request: Request<ModelName>) -> Answered<Metadata> {
        let ModelName { name, version } = request.into_inner();
        let Held { name, options, .. } = self.find(name, &version).await?;
        let describe =
            |TensorSpec { name, data_type, shape }| Tensor { name, datatype: data_type.name.into(), shape };
        let [inputs, outputs] =
            [options.inputs, options.outputs].map(|specs| specs.into_iter().map(describe).collect());
        Ok(Metadata { name, versions: vec![VERSION.into()], platform: PLATFORM.into(), inputs, outputs }
            .into())
    }

    /// In this call, a model that takes batches leaves their axis out of its shapes.
    async fn model_config(&self, request: Request<ModelName>) -> Answered<ConfigReply> {
        let ModelName { name, version } = request.into_inner();
        let Held { name, options, .. } = self.find(name, &version).await?;
        let specs = || options.inputs.iter().chain(&options.outputs);
        let batches = specs().next().is_some() && specs().all(|spec| spec.shape.first() == Some(&-1));
        let parts = |spec: &TensorSpec| {
            let number = (1..).zip(DataType::ALL).find(|(_, known)| *known == spec.data_type);
            (
                spec.name.clone(),
                number.map_or(0, |(number, _)| number),
                spec.shape[usize::from(batches)..].to_vec(),
            )
        };
        let input = options.inputs.iter().map(parts).map(|(name, data_type, dims)| ConfigInput {
            name,
            data_type,
            dims,
        });
        let output = options.outputs.iter().map(parts).map(|(name, data_type, dims)| ConfigOutput {
            name,
            data_type,
            dims,
        });
        let max_batch_size = if batches { options.max_batch as i32 } else { 0 };
        let config = Config {
            name,
            platform: PLATFORM.into(),
            max_batch_size,
            input: input.collect(),
            output: output.collect(),
        };
        Ok(ConfigReply { config: Some(config) }.into())
    }

    async fn model_infer(&self, request: Request<Encoded>) -> Answered<Reply> {
        let Call { model, version, id, inputs, outputs: wanted, raw } =
            Call::read(request.into_inner()).map_err(Status::invalid_argument)?;
        let held = self.find(model, &version).await?;
        let inputs = tensors::read(inputs, raw, &held.options.inputs).map_err(Status::invalid_argument)?;
        let results = self.with_link(async move |link| link.call(held.id, inputs).await).await?;
        let (outputs, raw) = tensors::write(results, &wanted).map_err(Status::invalid_argument)?;
        Ok(Reply { model: held.name, version: VERSION.into(), id, outputs, raw }.into())
    }
}
