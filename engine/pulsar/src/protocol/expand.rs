//! Decompression, into exactly the size that the producer stated.

use bytes::Bytes;
use flate2::{Decompress, FlushDecompress};
use pulsar::proto::{CompressionType, MessageMetadata};

pub(crate) fn expand(
    metadata: &MessageMetadata,
    payload: &Bytes,
    max_bytes: usize,
) -> Result<Bytes, String> {
    let code = metadata.compression.unwrap_or_default();
    let compression = CompressionType::try_from(code)
        .map_err(|_| format!("its compression is unknown ({code})"))?;
    let size = match compression {
        CompressionType::None => payload.len(),
        _ => metadata.uncompressed_size() as usize,
    };
    check_size(size, max_bytes)?;
    let decompress: fn(&[u8], &mut [u8]) -> Option<usize> = match compression {
        CompressionType::None => return Ok(payload.clone()),
        CompressionType::Lz4 => |from, to| lz4_flex::block::decompress_into(from, to).ok(),
        CompressionType::Zlib => inflate,
        CompressionType::Zstd => |from, to| zstd::bulk::decompress_to_buffer(from, to).ok(),
        // Java writes bare blocks, not Snappy's framed format.
        CompressionType::Snappy => |from, to| snap::raw::Decoder::new().decompress(from, to).ok(),
    };
    // A byte to spare shows data that is longer than stated.
    let mut expanded = vec![0; size + 1];
    if decompress(payload, &mut expanded) != Some(size) {
        let name = compression.as_str_name();
        return Err(format!("it is not {name} data of the stated {size} bytes"));
    }
    expanded.truncate(size);
    Ok(expanded.into())
}

pub(crate) fn check_size(size: usize, max_bytes: usize) -> Result<(), String> {
    if size > max_bytes {
        return Err(format!(
            "it takes {size} bytes, more than max_message_bytes({max_bytes})"
        ));
    }
    Ok(())
}

/// Java flushes its stream and never ends it, which a reader would call truncated.
fn inflate(from: &[u8], to: &mut [u8]) -> Option<usize> {
    let mut stream = Decompress::new(true);
    stream.decompress(from, to, FlushDecompress::Sync).ok()?;
    Some(stream.total_out() as usize)
}
