//! Asking an entity's owner, wherever that runs.

use std::{cell::RefCell, collections::HashMap, rc::Rc, time::Duration};

use bytes::Bytes;
use callboard_core::BrokerError;
use futures_util::StreamExt;
use tokio::{
    sync::{OnceCell, oneshot},
    task::JoinSet,
    time::timeout,
};

use super::{
    Layout, entries,
    requests::{Answer, Letter, Request, answers_channel, requests_channel},
};

/// An owner that takes longer to say a state is taken to be away, and its log is read instead.
const PATIENCE: Duration = Duration::from_millis(500);

type Outcome = Result<Option<Bytes>, String>;
type Waiting = Rc<RefCell<HashMap<u128, oneshot::Sender<Outcome>>>>;

pub(crate) struct Client {
    pub(crate) layout: Layout,
    waiting: Waiting,
    listener: OnceCell<JoinSet<()>>,
}

/// An answer that has not come yet.
pub(crate) struct Expected {
    pub(crate) token: u128,
    pub(crate) answer: oneshot::Receiver<Outcome>,
    waiting: Waiting,
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.waiting.borrow_mut().remove(&self.token);
    }
}

impl Client {
    pub(crate) fn new(layout: Layout) -> Self {
        Self {
            layout,
            waiting: Waiting::default(),
            listener: OnceCell::new(),
        }
    }

    /// Listens for the answer with a new token.
    pub(crate) async fn expect(&self) -> Result<Expected, BrokerError> {
        let listen = async || {
            let channel = answers_channel(&self.layout.name);
            let mut heard = self.layout.logs.listen(&channel, false).await?;
            let (mut task, waiting) = (JoinSet::new(), self.waiting.clone());
            task.spawn_local(async move {
                while let Some(heard) = heard.next().await {
                    if let Ok(Answer { token, result }) = entries::decode(&heard.payload)
                        && let Some(asker) = waiting.borrow_mut().remove(&token)
                    {
                        let _ = asker.send(result);
                    }
                }
            });
            Ok::<_, BrokerError>(task)
        };
        self.listener.get_or_try_init(listen).await?;
        let token = u128::from(entries::random()) << 64 | u128::from(entries::random());
        let (asker, answer) = oneshot::channel();
        self.waiting.borrow_mut().insert(token, asker);
        let waiting = self.waiting.clone();
        Ok(Expected {
            token,
            answer,
            waiting,
        })
    }

    async fn request(
        &self,
        key: &[u8],
        replay: Option<Letter<'_>>,
    ) -> Result<Outcome, BrokerError> {
        let (mut expected, logs) = (self.expect().await?, &self.layout.logs);
        let (token, key) = (expected.token, Bytes::copy_from_slice(key));
        let request = entries::encode(&Request { token, key, replay });
        if request.len() > logs.max_record() {
            return Ok(Err(
                "it is too large to be sent to its entity's owner".to_owned()
            ));
        }
        logs.send(&requests_channel(&self.layout.name), request.into())
            .await?;
        (&mut expected.answer)
            .await
            .map_err(BrokerError::unavailable)
    }

    /// Has the owner of a key's partition make a commit, and so find out if its log was claimed.
    pub(crate) async fn prompt(&self, key: &[u8]) -> Result<(), BrokerError> {
        let (token, key, replay) = (0, Bytes::copy_from_slice(key), None);
        let request = entries::encode(&Request { token, key, replay });
        (self.layout.logs)
            .send(&requests_channel(&self.layout.name), request.into())
            .await
    }

    /// An entity's committed state.
    pub(crate) async fn state(&self, key: &[u8]) -> Result<Option<Bytes>, BrokerError> {
        // Beginning to listen can take longer than that, and would be cut short each time.
        if self.expect().await.is_ok()
            && let Ok(Ok(Ok(state))) = timeout(PATIENCE, self.request(key, None)).await
        {
            return Ok(state);
        }
        let name = entries::key(entries::STATE, key);
        let restored = self
            .layout
            .read(self.layout.partition_of(key), |it| it == name)
            .await?;
        Ok(restored.table.get(&name).map(Bytes::copy_from_slice))
    }

    /// Has the owner run a dead letter once. The inner error is why that failed.
    pub(crate) async fn replay(
        &self,
        key: &[u8],
        letter: Letter<'_>,
        limit: Duration,
    ) -> Result<Result<(), String>, BrokerError> {
        let late = |_| {
            BrokerError::unavailable(format!(
                "its entity's owner did not answer within {limit:?}; a replica must be running, \
                 and the key must not wait for a retry. Replaying it again is safe"
            ))
        };
        Ok(timeout(limit, self.request(key, Some(letter)))
            .await
            .map_err(late)??
            .map(drop))
    }
}
