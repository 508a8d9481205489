//! From tokens to the bytes that they stand for.

use tokenizers::{Decoder, Model};

use super::Tokenizer;
use crate::text::alphabet::{byte_of_letter, fallback_byte};

impl Tokenizer {
    /// A whole text as it was written, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> String {
        let (mut bytes, mut previous) = (Vec::new(), None);
        for &id in ids {
            let spelling = self.spelling(id);
            let is_added_space = self.adds_space_after(previous.replace(id)) && spelling.starts_with(b" ");
            bytes.extend(&spelling[usize::from(is_added_space)..]);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A token on its own: a special one's name, or bytes that need not be whole characters.
    pub fn spelling(&self, id: u32) -> Vec<u8> {
        self.special_name(id).map(String::into_bytes).unwrap_or_else(|| {
            let mut bytes = Vec::new();
            self.spell(id, &mut bytes);
            bytes
        })
    }

    /// Appends the bytes that a token adds when it follows other text. They need not be whole characters.
    /// Models pad their vocabulary, so an id may have no token; it adds nothing.
    pub fn spell(&self, id: u32, bytes: &mut Vec<u8>) {
        let Some(token) = self.inner.id_to_token(id) else { return };
        if self.byte_level {
            // An added token is stored as plain text, though its letters may be in the byte alphabet, as `é` is.
            let is_added = self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
            let decoded: Option<Vec<u8>> = token.chars().map(byte_of_letter).collect();
            let is_piece = || self.inner.get_model().token_to_id(&token).is_some();
            let decoded = decoded.filter(|_| !is_added || is_piece());
            bytes.extend(decoded.unwrap_or_else(|| token.into_bytes()));
        } else if let Some(byte) = fallback_byte(&token).filter(|_| self.byte_fallback) {
            bytes.push(byte);
        } else {
            bytes.extend(self.decode_after_text(token).bytes());
        }
    }

    /// Decoders treat a text's first token apart, stripping its space, so this one is given a token to follow.
    fn decode_after_text(&self, token: String) -> String {
        const ANCHOR: &str = "a";
        let Some(decoder) = self.inner.get_decoder() else { return format!(" {token}") };
        let text = decoder.decode(vec![ANCHOR.to_owned(), token]).unwrap_or_default();
        text.strip_prefix(ANCHOR).unwrap_or(&text).to_owned()
    }
}
