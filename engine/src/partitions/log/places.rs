//! A map whose entries also have places, from 0 and without gaps.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

pub(super) struct PlacedMap<V> {
    entries: Vec<Slot<V>>,
    places: HashTable<usize>,
    hasher: RandomState,
}

struct Slot<V> {
    /// Kept, so that growing reads no key.
    hash: u64,
    key: Box<[u8]>,
    value: V,
}

impl<V> PlacedMap<V> {
    #[inline]
    fn find(&self, hash: u64, key: &[u8]) -> Option<usize> {
        let place = self.places.find(hash, |it| *self.entries[*it].key == *key);
        place.copied()
    }

    #[inline]
    pub(super) fn place_of(&self, key: &[u8]) -> Option<usize> {
        self.find(self.hasher.hash_one(key), key)
    }

    #[inline]
    pub(super) fn at(&self, place: usize) -> (&[u8], &V) {
        (&self.entries[place].key, &self.entries[place].value)
    }

    #[inline]
    pub(super) fn at_mut(&mut self, place: usize) -> (&[u8], &mut V) {
        let slot = &mut self.entries[place];
        (&slot.key, &mut slot.value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&[u8], &V)> {
        self.entries.iter().map(|it| (&*it.key, &it.value))
    }

    /// A new key comes last. A known one keeps its place, and its old value is returned.
    pub(super) fn insert(&mut self, key: &[u8], value: V) -> Option<V> {
        let hash = self.hasher.hash_one(key);
        if let Some(place) = self.find(hash, key) {
            return Some(std::mem::replace(&mut self.entries[place].value, value));
        }
        let (key, entries) = (key.into(), &mut self.entries);
        (self.places).insert_unique(hash, entries.len(), |it| entries[*it].hash);
        entries.push(Slot { hash, key, value });
        None
    }

    /// The last entry takes the place.
    pub(super) fn swap_remove(&mut self, place: usize) -> V {
        let removed = self.entries.swap_remove(place);
        if let Ok(entry) = self.places.find_entry(removed.hash, |it| *it == place) {
            entry.remove();
        }
        if let Some(moved) = self.entries.get(place) {
            let last = self.entries.len();
            let its = self.places.find_mut(moved.hash, |it| *it == last);
            *its.expect("each entry has a place") = place;
        }
        removed.value
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
        self.places.shrink_to_fit(|it| self.entries[*it].hash);
    }
}

impl<V> Default for PlacedMap<V> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            places: HashTable::new(),
            hasher: RandomState::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_places_as_a_list_would() {
        let (mut map, mut list) = (PlacedMap::default(), Vec::<([u8; 1], u32)>::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..5000 {
            let key = [random.u8(..100)];
            let place = list.iter().position(|it| it.0 == key);
            assert_eq!(map.place_of(&key), place);
            match (place, random.u8(..3)) {
                (Some(place), 0) => {
                    let old = std::mem::replace(&mut list[place].1, step);
                    assert_eq!(map.insert(&key, step), Some(old));
                }
                (Some(place), _) => assert_eq!(map.swap_remove(place), list.swap_remove(place).1),
                (None, 0) => map.shrink_to_fit(),
                (None, _) => {
                    list.push((key, step));
                    assert_eq!(map.insert(&key, step), None);
                }
            }
            assert!(map.iter().eq(list.iter().map(|it| (&it.0[..], &it.1))));
        }
    }
}
