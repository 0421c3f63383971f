//! Keeps the tree AVL-balanced. Each function takes a subtree and returns its new root.
//!
//! Recursion goes as deep as the tree is high: under 1.45 log2(n + 2).

use core::cmp::Ordering;

use super::{Intervals, Key, Rank};

type Tree = Option<Key>;

impl<T: Copy> Intervals<'_, T> {
    /// Hangs a filled slot into `tree`.
    pub(super) fn attach(&mut self, tree: Tree, new: Rank) -> Tree {
        let Some((rank, mut left, mut right)) = self.parts(tree) else { return Some(new.1) };
        if new < rank {
            left = self.attach(left, new);
        } else {
            right = self.attach(right, new);
        }
        self.join_balanced(left, rank.1, right)
    }

    /// Unhooks a slot from `tree`.
    pub(super) fn detach(&mut self, tree: Tree, old: Rank) -> Tree {
        let ((start, mut top), mut left, mut right) = self.parts(tree)?;
        match old.cmp(&(start, top)) {
            Ordering::Less => left = self.detach(left, old),
            Ordering::Greater => right = self.detach(right, old),
            Ordering::Equal => {
                let Some(successor) = self.first(right) else { return left };
                right = self.detach(right, successor);
                top = successor.1;
            }
        }
        self.join_balanced(left, top, right)
    }

    pub(super) fn height(&self, tree: Tree) -> u8 {
        self.node(tree).map_or(0, |(_, slot)| slot.height)
    }

    fn parts(&self, tree: Tree) -> Option<(Rank, Tree, Tree)> {
        self.node(tree).map(|(key, slot)| ((slot.start, key), slot.left(), slot.right()))
    }

    fn first(&self, tree: Tree) -> Option<Rank> {
        let (rank, left, _) = self.parts(tree)?;
        self.first(left).or(Some(rank))
    }

    /// Makes `top` the parent of two subtrees.
    fn join(&mut self, left: Tree, top: Key, right: Tree) -> Tree {
        let height = self.height(left).max(self.height(right)).saturating_add(1);
        let reach = self.reach(left).max(self.reach(right));
        let slot = self.slots.get_mut(top.index())?;
        (slot.left, slot.right) = (left.map(|key| key.0), right.map(|key| key.0));
        (slot.height, slot.reach) = (height, reach.max(slot.end));
        Some(top)
    }

    /// Joins subtrees whose heights differ by up to two, rotating if they do.
    fn join_balanced(&mut self, left: Tree, top: Key, right: Tree) -> Tree {
        match i16::from(self.height(left)) - i16::from(self.height(right)) {
            2.. => {
                let ((_, child), outer, inner) = self.parts(left)?;
                if self.height(outer) >= self.height(inner) {
                    let right = self.join(inner, top, right);
                    return self.join(outer, child, right);
                }
                let ((_, middle), before, after) = self.parts(inner)?;
                let (left, right) = (self.join(outer, child, before), self.join(after, top, right));
                self.join(left, middle, right)
            }
            ..=-2 => {
                let ((_, child), inner, outer) = self.parts(right)?;
                if self.height(outer) >= self.height(inner) {
                    let left = self.join(left, top, inner);
                    return self.join(left, child, outer);
                }
                let ((_, middle), before, after) = self.parts(inner)?;
                let (left, right) = (self.join(left, top, before), self.join(after, child, outer));
                self.join(left, middle, right)
            }
            _ => self.join(left, top, right),
        }
    }
}
