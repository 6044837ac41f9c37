//! Whether a segment may hold a key, from two small reads and however the keys are spread.
//!
//! A key's identity picks a bucket and gives a 32-bit tag. The index is a directory of each bucket's end and
//! checksum, and then the tags. Buckets carry their own checksums so that a lookup need not read the rest.
//! About one lookup in 60 million finds the tag of another key, which costs a scan of that segment's keys.

use arrow::buffer::MutableBuffer;

use crate::row_id::{RowId, checksum};

const TAGS_PER_BUCKET: usize = 64;

fn bucket_count(rows: usize) -> usize {
    rows / TAGS_PER_BUCKET + 1
}

fn place(key: RowId, buckets: usize) -> (usize, u32) {
    (((u64::from((key >> 32) as u32) * buckets as u64) >> 32) as usize, key as u32)
}

pub(crate) fn write(keys: &[RowId], out: &mut MutableBuffer) {
    let buckets = bucket_count(keys.len());
    let mut starts = vec![0; buckets + 1];
    keys.iter().for_each(|key| starts[place(*key, buckets).0 + 1] += 1);
    (0..buckets).for_each(|bucket| starts[bucket + 1] += starts[bucket]);
    let (mut next, mut tags) = (starts.clone(), vec![0_u32; keys.len()]);
    for (bucket, tag) in keys.iter().map(|key| place(*key, buckets)) {
        tags[next[bucket]] = tag;
        next[bucket] += 1;
    }
    for bounds in starts.windows(2) {
        out.extend_from_slice(&[bounds[1] as u32, checksum(bytemuck::cast_slice(&tags[bounds[0]..bounds[1]])) as u32]);
    }
    out.extend_from_slice(&tags);
}

/// `None` if the index is damaged.
pub(crate) fn may_hold(index: &[u32], rows: usize, key: RowId) -> Option<bool> {
    let (directory, tags) = index.split_at_checked(bucket_count(rows) * 2)?;
    let (bucket, tag) = place(key, bucket_count(rows));
    let start = if bucket == 0 { 0 } else { directory[bucket * 2 - 2] };
    let tags = tags.get(start as usize..directory[bucket * 2] as usize)?;
    (checksum(bytemuck::cast_slice(tags)) as u32 == directory[bucket * 2 + 1]).then(|| tags.contains(&tag))
}
