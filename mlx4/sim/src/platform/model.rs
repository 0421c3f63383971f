//! What a test may do to a card whose DMA reaches this process's memory.

use std::ops::Deref;

use crate::{Card, Command, Reply, SimHost, Verdict, Violation};

/// The card of a [`SimPlatform`](super::SimPlatform). It dereferences to the [`Card`], to inspect.
///
/// Breaking the card is safe. Making it lie or write is not, and needs [`unguarded`](Self::unguarded).
pub struct Model<'a>(pub(super) &'a mut Card<SimHost>);

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[doc = concat!("See [`Card::", stringify!($name), "`].")]
        pub fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            self.0.$name($($argument),*)
        }
    )*};
}

impl Model<'_> {
    forward! {
        fn take_violations() -> Vec<Violation>;
        fn mtt_entries_in_use() -> u64;
        fn objects() -> usize;
        fn on_command(hook: impl FnMut(&Command) -> Verdict + Send + 'static);
        fn reset();
        fn fail_catastrophically();
        fn remove();
        fn set_link(port: u8, up: bool);
        fn lose_packets(count: u32);
    }

    /// Shows each reply to `hook`. Replaces the last hook on replies.
    pub fn watch_replies(&mut self, mut hook: impl FnMut(&Command, &Reply) + Send + 'static) {
        self.0.on_reply(move |command, reply| hook(command, reply));
    }

    /// Grants `count` more requests to allocate or to map, and refuses the one after with `ENOMEM`.
    pub fn refuse_memory_after(&mut self, count: usize) {
        self.0.host_mut().requests_until_refusal = Some(count);
    }

    /// Calls that refusal off, and says whether it was still to come.
    pub fn grant_all_memory(&mut self) -> bool {
        self.0.host_mut().requests_until_refusal.take().is_some()
    }

    /// The card itself: to forge replies, completions and events, or to do DMA in its name.
    ///
    /// # Safety
    ///
    /// The driver believes the card. Nothing that is done here may have memory written while a
    /// reference covers it, and neither the card nor its host is replaced.
    pub unsafe fn unguarded(&mut self) -> &mut Card<SimHost> {
        self.0
    }
}

impl Deref for Model<'_> {
    type Target = Card<SimHost>;

    fn deref(&self) -> &Card<SimHost> {
        self.0
    }
}
