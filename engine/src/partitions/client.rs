//! Asking an entity's owner, wherever that runs.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use callboard_core::BrokerError;
use futures_util::{StreamExt, future::join_all};
use tokio::{
    sync::{OnceCell, oneshot},
    task::JoinSet,
    time::timeout,
};

use super::{
    Layout,
    entries::{self, LETTER},
    requests::{About, Answer, Letter, Request, answers_channel, requests_channel},
    store::Data,
};

/// An owner that takes longer to say a state is taken to be away, and its log is read instead.
const PATIENCE: Duration = Duration::from_millis(500);
const POSITIONS_AT_ONCE: usize = 1000;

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

    /// Begins to hear answers, unless it does.
    async fn listen(&self) -> Result<(), BrokerError> {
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
        self.listener.get_or_try_init(listen).await.map(drop)
    }

    /// Listens for the answer with a new token.
    pub(crate) async fn expect(&self) -> Result<Expected, BrokerError> {
        self.listen().await?;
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

    /// The inner error says that it is too large.
    async fn send(&self, token: u128, about: About<'_>) -> Result<Result<(), String>, BrokerError> {
        let (request, logs) = (
            entries::encode(&Request { token, about }),
            &self.layout.logs,
        );
        if request.len() > logs.max_record() {
            return Ok(Err(
                "it is too large to be sent to its entity's owner".to_owned()
            ));
        }
        let channel = requests_channel(&self.layout.name);
        logs.send(&channel, request.into()).await.map(Ok)
    }

    async fn request(&self, about: About<'_>) -> Result<Outcome, BrokerError> {
        let mut expected = self.expect().await?;
        match self.send(expected.token, about).await? {
            Ok(()) => (&mut expected.answer)
                .await
                .map_err(BrokerError::unavailable),
            Err(cause) => Ok(Err(cause)),
        }
    }

    /// Has the owner of a key's partition make a commit, and so find out if its log was claimed.
    pub(crate) async fn prompt(&self, key: &[u8]) -> Result<(), BrokerError> {
        let about = About::State(Bytes::copy_from_slice(key));
        self.send(0, about).await.map(drop)
    }

    /// Removes the notes of dead letters that are purged, by their messages' positions. A letter
    /// need not have a key, so every partition is told. The log of one without an owner is amended.
    pub(crate) async fn forget_letters(&self, positions: &[String]) -> Result<(), BrokerError> {
        self.listen().await?;
        let mut unowned = Vec::new();
        for partitions in Vec::from_iter(0..self.layout.partitions).chunks(64) {
            let told = partitions.iter().map(async |partition| {
                for some in positions.chunks(POSITIONS_AT_ONCE) {
                    let request = self.request(About::Purged(*partition, some.into()));
                    if !matches!(timeout(4 * PATIENCE, request).await, Ok(Ok(Ok(_)))) {
                        return Some(*partition);
                    }
                }
                None
            });
            unowned.extend(join_all(told).await.into_iter().flatten());
        }
        let keys = HashSet::<_>::from_iter(positions.iter().map(|it| entries::key(LETTER, it)));
        for partition in unowned {
            let noted = self.layout.read(partition, |it| keys.contains(it)).await?;
            if noted.table.of_kind(LETTER).next().is_some() {
                let forget = |_: &mut _, data: &mut Data| {
                    positions.iter().for_each(|it| data.forget_letter(it));
                    Ok(())
                };
                self.layout.amend(partition, forget).await?;
            }
        }
        Ok(())
    }

    /// An entity's committed state.
    pub(crate) async fn state(&self, key: &[u8]) -> Result<Option<Bytes>, BrokerError> {
        let about = About::State(Bytes::copy_from_slice(key));
        // Beginning to listen can take longer than that, and would be cut short each time.
        if self.listen().await.is_ok()
            && let Ok(Ok(Ok(state))) = timeout(PATIENCE, self.request(about)).await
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
        let about = About::Replay(Bytes::copy_from_slice(key), letter);
        Ok(timeout(limit, self.request(about))
            .await
            .map_err(late)??
            .map(drop))
    }
}
