//! Reads a list or a Table from a response body one element at a time, so that memory does not grow with its length.

use super::REQUEST_TIMEOUT;
use axum::body::{Body, BodyDataStream};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Deserializer, Value, value::RawValue};
use tokio::time::timeout;

/// Why a member's response cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum ReadError {
    #[error("its response was interrupted")]
    Interrupted,
    #[error("its response stalled for {} s", REQUEST_TIMEOUT.as_secs())]
    Timeout,
    #[error("its response is not a complete Kubernetes object")]
    Malformed,
    #[error("an object in its response is malformed or larger than {} MiB", MAX_ELEMENT_BYTES >> 20)]
    ElementTooLarge,
}

/// The maximum size of one element as JSON. etcd stores objects of up to 1.5 MiB, which escaping can expand sixfold.
const MAX_ELEMENT_BYTES: usize = 16 << 20;

/// A response body with a buffer of the bytes that have been received but not parsed.
pub struct JsonReader {
    /// `None` once the body has ended.
    body: Option<BodyDataStream>,
    buffer: Vec<u8>,
    /// The index in `buffer` of the first byte that has not been parsed.
    offset: usize,
}

impl JsonReader {
    pub fn new(body: Body) -> Self {
        Self { body: Some(body.into_data_stream()), buffer: Vec::new(), offset: 0 }
    }

    /// Returns true if the whole body has been received.
    pub fn is_received(&self) -> bool {
        self.body.is_none()
    }

    /// Receives until `byte_count` unparsed bytes are buffered, or the body ends.
    pub async fn fill_buffer(&mut self, byte_count: usize) -> Result<(), ReadError> {
        self.buffer.drain(..self.offset);
        self.offset = 0;
        while self.buffer.len() < byte_count {
            let Some(body) = &mut self.body else { break };
            match timeout(REQUEST_TIMEOUT, body.next()).await {
                Ok(Some(Ok(chunk))) => self.buffer.extend_from_slice(&chunk),
                Ok(None) => self.body = None,
                Ok(Some(Err(_))) => return Err(ReadError::Interrupted),
                Err(_) => return Err(ReadError::Timeout),
            }
        }
        Ok(())
    }

    /// Skips whitespace, and returns the next byte without consuming it.
    async fn peek_byte(&mut self) -> Result<u8, ReadError> {
        loop {
            match self.buffer.get(self.offset) {
                Some(byte) if byte.is_ascii_whitespace() => self.offset += 1,
                Some(byte) => return Ok(*byte),
                None if self.is_received() => return Err(ReadError::Malformed),
                None => self.fill_buffer(1).await?,
            }
        }
    }

    /// Consumes the next byte if it is `expected`, and returns whether it was.
    async fn consume_byte(&mut self, expected: u8) -> Result<bool, ReadError> {
        let is_expected = self.peek_byte().await? == expected;
        self.offset += usize::from(is_expected);
        Ok(is_expected)
    }

    async fn require_byte(&mut self, expected: u8) -> Result<(), ReadError> {
        if self.consume_byte(expected).await? { Ok(()) } else { Err(ReadError::Malformed) }
    }

    pub async fn read_value<T: DeserializeOwned>(&mut self) -> Result<T, ReadError> {
        loop {
            let unparsed = &self.buffer[self.offset..];
            let mut values = Deserializer::from_slice(unparsed).into_iter::<T>();
            // A number that ends with the buffer may continue in the next chunk.
            if let Some(Ok(value)) = values.next()
                && (values.byte_offset() < unparsed.len() || self.is_received())
            {
                self.offset += values.byte_offset();
                return Ok(value);
            }
            let unparsed_count = unparsed.len();
            if self.is_received() {
                return Err(ReadError::Malformed);
            }
            if unparsed_count > MAX_ELEMENT_BYTES {
                return Err(ReadError::ElementTooLarge);
            }
            // Doubling keeps the repeated parsing of a large value linear.
            self.fill_buffer((2 * unparsed_count).min(MAX_ELEMENT_BYTES) + 1).await?;
        }
    }
}

/// The fields of a list or a Table other than its elements.
#[derive(Default)]
pub struct ListHeader {
    pub api_version: String,
    pub kind: String,
    pub resource_version: String,
    /// `None` unless it is a Table.
    pub column_definitions: Option<Vec<Value>>,
}

#[derive(Clone, Copy)]
enum Position {
    Start,
    InFields,
    InElements,
    End,
}

pub struct ListReader {
    json: JsonReader,
    position: Position,
    /// It is complete once [`Self::read_element`] has returned `None`. A Table's columns precede its rows.
    pub header: ListHeader,
}

impl ListReader {
    pub fn new(json: JsonReader) -> Self {
        Self { json, position: Position::Start, header: ListHeader::default() }
    }

    /// Returns the next item or row, or `None` after the list's closing brace.
    pub async fn read_element(&mut self) -> Result<Option<Box<RawValue>>, ReadError> {
        loop {
            match self.position {
                Position::Start => {
                    self.json.require_byte(b'{').await?;
                    self.position = Position::InFields;
                }
                Position::InFields => {
                    if self.json.consume_byte(b'}').await? {
                        self.position = Position::End;
                    } else {
                        self.json.consume_byte(b',').await?;
                        self.read_field().await?;
                    }
                }
                Position::InElements => {
                    if self.json.consume_byte(b']').await? {
                        self.position = Position::InFields;
                    } else {
                        self.json.consume_byte(b',').await?;
                        return self.json.read_value().await.map(Some);
                    }
                }
                Position::End => return Ok(None),
            }
        }
    }

    async fn read_field(&mut self) -> Result<(), ReadError> {
        let name: String = self.json.read_value().await?;
        self.json.require_byte(b':').await?;
        if matches!(name.as_str(), "items" | "rows") && self.json.consume_byte(b'[').await? {
            if name == "rows" && self.header.column_definitions.is_none() {
                self.header.column_definitions = Some(Vec::new());
            }
            self.position = Position::InElements;
            return Ok(());
        }
        let value: Value = self.json.read_value().await?;
        let to_string = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        match (name.as_str(), value) {
            ("apiVersion", value) => self.header.api_version = to_string(&value),
            ("kind", value) => self.header.kind = to_string(&value),
            ("metadata", value) => self.header.resource_version = to_string(&value["resourceVersion"]),
            ("columnDefinitions", Value::Array(columns)) => self.header.column_definitions = Some(columns),
            ("items" | "rows", value) if !value.is_null() => return Err(ReadError::Malformed),
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures::stream;
    use std::convert::Infallible;

    fn create_reader(json: &str, chunk_size: usize) -> ListReader {
        let chunks: Vec<_> =
            json.as_bytes().chunks(chunk_size).map(|chunk| Ok::<_, Infallible>(chunk.to_vec())).collect();
        ListReader::new(JsonReader::new(Body::from_stream(stream::iter(chunks))))
    }

    async fn read_all(reader: &mut ListReader) -> Result<Vec<String>, ReadError> {
        let mut elements = Vec::new();
        while let Some(element) = reader.read_element().await? {
            elements.push(element.get().to_owned());
        }
        Ok(elements)
    }

    const LIST: &str = r#"{ "n": -12.5e3, "items" : [ {"a": "é\"]}"} , {"b": [1]} ], "kind": "L", "metadata": {"resourceVersion": "7"}}"#;

    #[tokio::test]
    async fn result_is_independent_of_chunk_boundaries() {
        for chunk_size in 1..=LIST.len() {
            let mut reader = create_reader(LIST, chunk_size);
            assert_eq!(read_all(&mut reader).await.unwrap(), [r#"{"a": "é\"]}"}"#, r#"{"b": [1]}"#]);
            assert_eq!((&*reader.header.kind, &*reader.header.resource_version), ("L", "7"));
        }
    }

    #[tokio::test]
    async fn every_truncated_list_is_an_error() {
        for length in (0..LIST.len()).filter(|length| LIST.is_char_boundary(*length)) {
            assert!(read_all(&mut create_reader(&LIST[..length], 5)).await.is_err(), "{length}");
        }
    }

    #[tokio::test]
    async fn unbounded_element_fails_at_size_limit() {
        let chunks = stream::iter([br#"{"items": [""#.to_vec()]).chain(stream::repeat(vec![b'x'; 1 << 20]));
        let mut reader = ListReader::new(JsonReader::new(Body::from_stream(chunks.map(Ok::<_, Infallible>))));
        assert!(reader.read_element().await.unwrap_err().to_string().contains("larger than 16 MiB"));
    }
}
