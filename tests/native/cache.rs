//! Random operations on the cache, against a plain list, with bytes moved through every key.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use mlx4::{
    Access, CacheLimits, CacheSlot, Cached, Cq, Error, OwnedCache, Pd, Qp, QpConfig, QueueSlot,
    Queues, Region, RemoteRegion,
};
use mlx4_sim::Options;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::rig::{File, PAGE, context, open, seeded};

const ARENA: usize = 48 * PAGE as usize;
const ENTRIES: usize = 6;
const PINNED: u64 = 28 * PAGE;

#[derive(Clone, Debug)]
enum Step {
    Get {
        range: Range<usize>,
        access: Access,
        hold: bool,
    },
    /// Asks again for what an earlier step asked for.
    Repeat(Index),
    Release(Index),
    Invalidate(Range<usize>),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let range = || {
        let start = prop_oneof![0..ARENA, (0..ARENA).prop_map(|at| at & !0xfff)];
        let len = prop_oneof![1..100_usize, Just(4096), 1..20_000_usize, 1..100_000_usize];
        (start, len).prop_map(|(start, len)| start..ARENA.min(start + len))
    };
    let access =
        select(vec![Access::empty(), Access::LOCAL_WRITE, Access::REMOTE_READ, Access::READ_WRITE]);
    let get = (range(), access, prop::bool::weighted(0.3));
    let step = prop_oneof![
        5 => get.prop_map(|(range, access, hold)| Step::Get { range, access, hold }),
        3 => any::<Index>().prop_map(Step::Repeat),
        2 => any::<Index>().prop_map(Step::Release),
        1 => range().prop_map(Step::Invalidate),
    ];
    prop::collection::vec(step, 1..80)
}

fn pages(range: &Range<usize>) -> Range<usize> {
    range.start & !0xfff..range.end.next_multiple_of(0x1000)
}

fn is_remote(access: Access) -> bool {
    !Access::LOCAL_WRITE.contains(access)
}

struct Entry {
    key: u32,
    range: Range<usize>,
    access: Access,
    uses: usize,
    valid: bool,
}

/// A cache that does not merge, with the entry that was released last at the end.
#[derive(Default)]
struct Reference(Vec<Entry>);

impl Reference {
    fn pinned(&self) -> u64 {
        self.0.iter().map(|entry| pages(&entry.range).len() as u64).sum()
    }

    /// The keys of the entries that may serve a request.
    fn servers(&self, range: &Range<usize>, access: Access) -> Vec<u32> {
        let serves = |entry: &&Entry| {
            if is_remote(access) || is_remote(entry.access) {
                return (&entry.range, entry.access) == (range, access);
            }
            entry.access.contains(access)
                && entry.range.start <= range.start
                && range.end <= entry.range.end
        };
        self.0.iter().filter(|entry| entry.valid).filter(serves).map(|entry| entry.key).collect()
    }

    /// Makes room for a request that missed, if that can be done.
    fn make_room(&mut self, range: &Range<usize>, access: Access) -> bool {
        let pages = pages(range);
        self.0.retain(|entry| {
            let is_inside = pages.start <= entry.range.start && entry.range.end <= pages.end;
            is_remote(access) || entry.uses != 0 || !is_inside || !access.contains(entry.access)
        });
        while self.0.len() == ENTRIES || self.pinned() + pages.len() as u64 > PINNED {
            let Some(oldest) = self.0.iter().position(|entry| entry.uses == 0) else {
                return false;
            };
            self.0.remove(oldest);
        }
        true
    }

    /// Checks the outcome of a request, and follows it.
    fn get(&mut self, range: Range<usize>, access: Access, key: Option<u32>) {
        let servers = self.servers(&range, access);
        if servers.is_empty() {
            assert_eq!(self.make_room(&range, access), key.is_some());
            let range = if is_remote(access) { range } else { pages(&range) };
            assert!(self.0.iter().all(|entry| Some(entry.key) != key), "a miss got an old key");
            self.0.extend(key.map(|key| Entry { key, range, access, uses: 1, valid: true }));
        } else {
            let key = key.filter(|key| servers.contains(key)).expect("a hit");
            self.0.iter_mut().filter(|entry| entry.key == key).for_each(|entry| entry.uses += 1);
        }
    }

    fn release(&mut self, key: u32) {
        let mut entry = self.0.remove(self.0.iter().position(|entry| entry.key == key).unwrap());
        entry.uses -= 1;
        self.0.extend(Some(entry).filter(|entry| entry.valid || entry.uses != 0));
    }

    fn invalidate(&mut self, range: &Range<usize>) {
        self.0.retain_mut(|entry| {
            entry.valid &= entry.range.end <= range.start || range.end <= entry.range.start;
            entry.valid || entry.uses != 0
        });
    }
}

/// A queue pair that is its own peer, and what the arena should hold.
struct Mover<'c, 'a> {
    queues: Queues<'c, File<'a>>,
    cq: Cq,
    qp: Qp,
    scratch: Region<'c, File<'a>>,
    expected: Vec<u8>,
    random: fastrand::Rng,
}

impl<'c, 'a> Mover<'c, 'a> {
    fn new(pd: &Pd<'c, File<'a>>, slots: &'c mut [QueueSlot]) -> Self {
        let mut queues = Queues::new(pd.context(), slots).unwrap();
        let cq = queues.create_cq(QpConfig::default().completions()).unwrap();
        let qp = Self::connect(&mut queues, pd, cq);
        let scratch = pd.allocate(ARENA, Access::READ_WRITE).unwrap();
        Self {
            queues,
            cq,
            qp,
            scratch,
            expected: vec![0; ARENA],
            random: fastrand::Rng::with_seed(1),
        }
    }

    fn connect(queues: &mut Queues<'c, File<'a>>, pd: &Pd<'c, File<'a>>, cq: Cq) -> Qp {
        let qp = queues.create_qp(pd, cq, &QpConfig::default()).unwrap();
        queues.connect(qp, &queues.endpoint(qp).unwrap()).unwrap();
        qp
    }

    fn succeeded(&mut self) -> bool {
        let succeeded = self.queues.wait(self.cq, Duration::from_secs(1)).unwrap().status().is_ok();
        if !succeeded {
            self.queues.destroy_qp(self.qp, drop).unwrap();
            self.qp = Self::connect(&mut self.queues, self.scratch.pd(), self.cq);
        }
        succeeded
    }

    fn peer_reads(&mut self, remote: RemoteRegion) -> bool {
        let into = self.scratch.buffer(0..remote.len() as usize).unwrap();
        self.queues.sender(self.qp).unwrap().read(into, &remote, 0).unwrap();
        self.succeeded()
    }

    fn peer_writes(&mut self, remote: RemoteRegion) -> bool {
        let from = self.scratch.buffer(0..remote.len() as usize).unwrap();
        self.queues.sender(self.qp).unwrap().write(from, &remote, 0).unwrap();
        self.succeeded()
    }

    /// Uses every right that was asked for, and tries for a byte and a right more.
    fn exercise(&mut self, keys: &Cached<'_, 'c, File<'a>>, range: Range<usize>, access: Access) {
        let (remote, scratch) = (keys.remote(), self.scratch.remote());
        let mut fresh = vec![0; range.len()];
        self.random.fill(&mut fresh);
        self.scratch.write(0, &fresh).unwrap();
        assert_eq!(self.peer_writes(remote), access.contains(Access::REMOTE_WRITE));
        if access == Access::LOCAL_WRITE {
            self.queues.sender(self.qp).unwrap().read(keys.buffer().unwrap(), &scratch, 0).unwrap();
            assert!(self.succeeded());
        }
        if access.writes() {
            self.expected[range.clone()].copy_from_slice(&fresh);
        }

        self.scratch.write(0, &vec![0xff; range.len()]).unwrap();
        assert_eq!(self.peer_reads(remote), is_remote(access));
        if !is_remote(access) {
            self.queues
                .sender(self.qp)
                .unwrap()
                .write(keys.buffer().unwrap(), &scratch, 0)
                .unwrap();
            assert!(self.succeeded());
        }
        self.scratch.read(0, &mut fresh).unwrap();
        assert!(fresh == self.expected[range]);
        for outside in [remote.iova() - 1, remote.iova() + remote.len()] {
            assert!(!self.peer_reads(RemoteRegion::new(outside, 1, remote.rkey())));
        }
    }
}

/// With merging, which entries exist is the cache's own choice, so only its promises are checked.
fn run(steps: Vec<Step>, merged_bytes: u64) {
    let card = open(&Options { scattered: true, ..Options::default() });
    let context = context(&card);
    let pd = context.create_pd().unwrap();
    let (mut slots, mut queue_slots) =
        (vec![CacheSlot::new(); ENTRIES], [const { QueueSlot::new() }; 2]);
    let limits = CacheLimits { pinned_bytes: PINNED, merged_bytes };
    let cache = OwnedCache::new(&pd, context.allocate(ARENA).unwrap(), &mut slots, limits).unwrap();
    let mut mover = Mover::new(&pd, &mut queue_slots);
    mover.random.fill(&mut mover.expected);
    cache.write(0, &mover.expected).unwrap();
    let mut reference = (merged_bytes == 0).then(Reference::default);
    let (mut asked, mut held, mut granted) = (Vec::new(), Vec::new(), HashMap::new());

    for step in steps {
        let (mut request, mut released) = (None, None);
        match step {
            Step::Get { range, access, hold } => request = Some((range, access, hold)),
            Step::Repeat(index) if !asked.is_empty() => request = Some(index.get(&asked)).cloned(),
            Step::Release(index) if !held.is_empty() => {
                released = Some(held.swap_remove(index.index(held.len())))
            }
            Step::Invalidate(range) => {
                cache.invalidate(range.clone()).unwrap();
                reference.iter_mut().for_each(|reference| reference.invalidate(&range));
            }
            Step::Repeat(_) | Step::Release(_) => {}
        }
        if let Some((range, access, hold)) = request {
            asked.push((range.clone(), access, false));
            let outcome = cache.get(range.clone(), access);
            if let Some(reference) = &mut reference {
                reference.get(range.clone(), access, outcome.as_ref().ok().map(Cached::lkey));
            }
            match outcome {
                Ok(keys) => {
                    mover.exercise(&keys, range, access);
                    granted.extend(is_remote(access).then(|| (keys.lkey(), keys.remote())));
                    if hold { held.push(keys) } else { released = Some(keys) }
                }
                Err(error) => assert!(
                    matches!(error, Error::CacheBusy { entries, .. } if entries <= held.len())
                ),
            }
        }
        let released = released.map(|keys| keys.lkey());
        let stats = cache.stats();
        assert!(stats.entries <= ENTRIES && stats.pinned_bytes <= PINNED);
        if let Some(reference) = &mut reference {
            released.into_iter().for_each(|key| reference.release(key));
            assert_eq!(
                (stats.entries, stats.pinned_bytes),
                (reference.0.len(), reference.pinned())
            );
            granted.retain(|&key, remote| {
                let lives = reference.0.iter().any(|entry| entry.key == key);
                assert!(lives || !mover.peer_reads(*remote), "a key outlived its entry");
                lives
            });
        }
    }

    drop(held);
    assert!(cache.into_memory().unwrap().bytes() == mover.expected);
    assert!(granted.into_values().all(|remote| !mover.peer_reads(remote)));
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn the_cache_does_what_a_list_does(steps in steps()) {
        run(steps, 0);
    }

    #[test]
    fn merging_keeps_every_promise(steps in steps()) {
        run(steps, 16 * PAGE);
    }
}
