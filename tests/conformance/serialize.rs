//! The `serde` feature.

use serde_test::{Configure, Readable, Token, assert_de_tokens_error, assert_tokens};
use ucr::{Access, Address, Context, Lane};

use crate::lanes::ranks;

fn as_bytes(bytes: &[u8]) -> Vec<Token> {
    let each = bytes.iter().map(|&byte| Token::U8(byte));
    [Token::Seq { len: Some(bytes.len()) }].into_iter().chain(each).chain([Token::SeqEnd]).collect()
}

#[test]
fn addresses_and_keys_serialize_as_text_or_bytes() {
    ranks(Lane::Tcp, 1).run(|_| {
        let worker = Context::new().unwrap().worker().unwrap();
        let (address, key) = (worker.address(), worker.window(8, Access::READ).unwrap().key());
        assert_tokens(&address.clone().readable(), &[Token::Str(address.to_string().leak())]);
        assert_tokens(&key.clone().readable(), &[Token::Str(key.to_string().leak())]);
        assert_tokens(&address.clone().compact(), &as_bytes(&address.to_bytes()));
        assert_tokens(&key.clone().compact(), &as_bytes(&key.to_bytes()));

        let error = "junk".parse::<Address>().unwrap_err().to_string();
        assert_de_tokens_error::<Readable<Address>>(&[Token::Str("junk")], &error);
    });
}
