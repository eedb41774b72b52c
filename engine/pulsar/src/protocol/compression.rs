//! Compression, and decompression into exactly the size that the producer stated.

use std::io::Write;

use bytes::Bytes;
use flate2::{Decompress, FlushDecompress, write::ZlibEncoder};
use pulsar::proto::{CompressionType, MessageMetadata};

use super::entry::Defect;

/// Less than this gains too little.
const MIN_BYTES: usize = 512;

/// How a producer compresses its entries. Readers need no setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// It does not.
    #[default]
    None,
    /// LZ4.
    Lz4,
    /// zlib.
    Zlib,
    /// Zstandard.
    Zstd,
    /// Snappy.
    Snappy,
}

impl Compression {
    pub(super) fn code(self) -> i32 {
        i32::from(match self {
            Self::None => CompressionType::None,
            Self::Lz4 => CompressionType::Lz4,
            Self::Zlib => CompressionType::Zlib,
            Self::Zstd => CompressionType::Zstd,
            Self::Snappy => CompressionType::Snappy,
        })
    }

    /// `None` if the bytes are better sent as they are.
    pub(super) fn compress(self, bytes: &[u8]) -> Option<Vec<u8>> {
        let compressed = match self {
            Self::None => return None,
            _ if !(MIN_BYTES..=i32::MAX as usize).contains(&bytes.len()) => return None,
            Self::Lz4 => lz4_flex::block::compress(bytes),
            Self::Zlib => {
                let mut encoder = ZlibEncoder::new(Vec::new(), flate2::Compression::default());
                encoder
                    .write_all(bytes)
                    .and_then(|()| encoder.finish())
                    .ok()?
            }
            Self::Zstd => zstd::bulk::compress(bytes, zstd::DEFAULT_COMPRESSION_LEVEL).ok()?,
            Self::Snappy => snap::raw::Encoder::new().compress_vec(bytes).ok()?,
        };
        (compressed.len() < bytes.len()).then_some(compressed)
    }
}

pub(crate) fn expand(
    metadata: &MessageMetadata,
    payload: &Bytes,
    max_bytes: usize,
) -> Result<Bytes, Defect> {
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

pub(crate) fn check_size(size: usize, max_bytes: usize) -> Result<(), Defect> {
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
