//! Choices that are read from bytes.

/// The rest of an input. Once it is used up, every choice is the plainest.
pub struct Noise<'a>(pub &'a [u8]);

impl Noise<'_> {
    /// The input that `seed` stands for.
    pub fn seeded(seed: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    }

    /// Whether it is used up.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Any byte.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// Any 32 bits.
    pub fn word(&mut self) -> u32 {
        u32::from_le_bytes([(); 4].map(|()| self.byte()))
    }

    /// A number below `end`, which is not zero. It takes a single byte if that is enough.
    pub fn below(&mut self, end: usize) -> usize {
        (if end <= 256 { self.byte().into() } else { self.word() as usize }) % end
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Any bytes.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        bytes.fill_with(|| self.byte());
    }

    /// Sound input gets further than noise does, so only a few bytes change, often to extremes.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(4).min(bytes.len()) {
            let (start, len, any) =
                (self.below(bytes.len()), self.pick(&[1, 1, 4, 8]), self.byte());
            let value = self.pick(&[0, 0xff, any]);
            bytes[start..].iter_mut().take(len).for_each(|byte| *byte = value);
        }
    }
}
