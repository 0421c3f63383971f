//! The memory-region paths.

use core::ops::Range;

use mlx4::*;

use crate::keep::{S, Unknown};

type Bytes = Range<usize>;

keep! {
    |profile: &native::Profile, slots: &mut [native::CardSlot]| native::Card::open(Unknown, profile, slots);
    |file: S, slots: &'c mut [Slot]| Context::open(file, slots);
    |context: &'c Context<'c, S>| context.create_pd();
    |context: &'c Context<'c, S>, len: usize| context.allocate(len);
    |context: &Context<'c, S>| context.sweep();
    |pd: Pd<'c, S>| pd.destroy();

    |pd: &Pd<'c, S>, memory: Memory<'c>, access: Access| pd.register(memory, access);
    |pd: &Pd<'c, S>, memory: Memory<'c>, access: Access, iova: u64| pd.register_at(memory, access, iova);
    |pd: &Pd<'c, S>, allocation: Allocation, access: Access| pd.allocate(allocation, access);
    |region: Region<'c, S>, change: Change<'c, S>| region.reregister(change);
    |region: Region<'c, S>, change: Change<'c, S>| region.replace(change);
    |region: Region<'c, S>| region.deregister();
    |region: DeadRegion<'c, S>| region.deregister();
    |region: &Region<'c, S>| region.response().translation();
    |region: &mut Region<'c, S>, range: Bytes| region.buffer(range);
    |region: &Region<'c, S>, at: usize, into: &mut [u8]| region.read(at, into);
    |region: &mut Region<'c, S>, at: usize, from: &[u8]| region.write(at, from);
    |remote: RemoteRegion, range: Range<u64>| (remote.at(range.start), remote.slice(range));

    |region: &mut Region<'c, S>| region.export().map(Token::to_bytes);
    // SAFETY: nothing here is ever run.
    |region: &mut Region<'c, S>| unsafe { region.revoke() };
    // SAFETY: as above.
    |bytes: &[u8]| unsafe { Token::from_bytes(bytes) };
    |file: S, token: &Token, slots: &'c mut [Slot]| Context::import(file, token, slots);
    |context: &'c Context<'c, S>, token: &Token| context.import_region(token);
    |region: &mut ImportedRegion<'c, S>, range: Bytes| region.buffer(range);

    |buffer: &mut Buffer<'c>, at: usize| (buffer.split_off(at), buffer.set_len(at));
    |buffer: &mut Buffer<'c>, next: Buffer<'c>| buffer.join(next);
    |buffer: &mut Buffer<'c>, len: usize| (buffer.prepend(len), buffer.strip(len));
    |buffer: &mut Buffer<'c>, at: usize, bytes: &mut [u8]| (buffer.read(at, bytes), buffer.write(at, bytes));
    |buffer: &mut Buffer<'c>, bytes: &[u8]| (buffer.set(bytes), buffer.bytes_mut());

    |pd: &Pd<'c, S>, config: &PoolConfig| pd.allocate_pool(config);
    |pool: &Pool<'c>, batch: usize| (pool.take(), pool.cache(batch));
    |cache: &mut PoolCache<'c>, buffer: Buffer<'c>| (cache.give(buffer), cache.take());

    |pd: &Pd<'c, S>, memory: Memory<'c>, slots: &'c mut [CacheSlot], limits: CacheLimits|
        OwnedCache::new(pd, memory, slots, limits);
    |cache: &OwnedCache<'c, S>, range: Bytes, access: Access| cache.get(range, access).map(|used| used.buffer());
    |cache: OwnedCache<'c, S>| cache.into_memory();
    |cache: &Cache<'c, S>, bytes: &[u8], access: Access| (cache.get(bytes, access), cache.invalidate(bytes));

    |pd: &Pd<'c, S>, kind: WindowType| pd.create_window(kind).map(Window::destroy);
    |pd: &Pd<'c, S>, pages: u32| pd.create_fast_region(pages);
    |region: &mut FastRegion<'c, S>, memory: Memory<'c>, access: Access| region.stage(memory, access);
    |region: &mut FastRegion<'c, S>| region.release();
    |region: FastRegion<'c, S>| region.deregister();
}
