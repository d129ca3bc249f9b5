//! The path and query that go out for an `httpGet.path`, as Go's `url.Parse` and `URL.RequestURI` make them.
//!
//! The url crate follows browsers instead: it resolves `..`, turns `\` into `/` and escapes quotes in a query.

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b'$')
    .remove(b'&')
    .remove(b'+')
    .remove(b',')
    .remove(b'/')
    .remove(b':')
    .remove(b';')
    .remove(b'=')
    .remove(b'@');
/// A path that has nothing but these, letters and digits goes out as it is spelt.
const KEPT_IN_PATH: &[u8] = b"-_.~$&+,/:;=@!'()*[]%";
/// Go sends these raw too, which makes a request line that hyper will not write.
const ESCAPED_IN_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');

pub fn request_target(text: &str) -> String {
    // What is no URL is a path from its first byte to its last.
    let target = parse(text).unwrap_or_else(|| percent_encode(text.as_bytes(), ESCAPED_IN_PATH).to_string());
    if target.starts_with('/') { target } else { format!("/{target}") }
}

fn parse(text: &str) -> Option<String> {
    let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
    let (path, query) = text.split_once('?').map_or((text, None), |(path, query)| (path, Some(query)));
    let path = without_origin(path)?;
    if text.contains(|letter: char| letter.is_ascii_control())
        || !has_valid_escapes(path)
        || !has_valid_escapes(fragment)
    {
        return None;
    }
    let mut target = if path.bytes().all(|byte| byte.is_ascii_alphanumeric() || KEPT_IN_PATH.contains(&byte)) {
        path.to_owned()
    } else {
        percent_encode(&percent_decode_str(path).collect::<Vec<_>>(), ESCAPED_IN_PATH).to_string()
    };
    if let Some(query) = query {
        target.push('?');
        for letter in query.split_inclusive(|_| true) {
            if letter.is_ascii() {
                target.extend(percent_encode(letter.as_bytes(), ESCAPED_IN_QUERY))
            } else {
                target += letter
            }
        }
    }
    Some(target)
}

/// A scheme and a host in the path give way to the probe's own.
fn without_origin(text: &str) -> Option<&str> {
    let is_scheme = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
    };
    let (rest, has_scheme) = match text.split_once(':') {
        Some((scheme, rest)) if is_scheme(scheme) && rest.starts_with('/') => (rest, true),
        Some((first_segment, _)) if !first_segment.contains('/') => return None,
        _ => (text, false),
    };
    match rest.strip_prefix("//").filter(|after| has_scheme || !after.starts_with('/')) {
        Some(after) => {
            let (host, path) = after.split_at(after.find('/').unwrap_or(after.len()));
            (host.is_empty() || host.parse::<http::uri::Authority>().is_ok()).then_some(path)
        }
        None => Some(rest),
    }
}

fn has_valid_escapes(text: &str) -> bool {
    text.split('%')
        .skip(1)
        .all(|after| after.as_bytes().first_chunk::<2>().is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_goes_out_as_go_sends_it() {
        for (path, sent) in [
            ("", "/"),
            ("healthz", "/healthz"),
            ("?full", "/?full"),
            ("/a/../b/./%2e%2e/c", "/a/../b/./%2e%2e/c"),
            ("/a%2Fb/[0]", "/a%2Fb/[0]"),
            ("/a b%2Fc/[0]", "/a%20b/c/%5B0%5D"),
            ("/a\\b|é", "/a%5Cb%7C%C3%A9"),
            ("/q?select='a'&b=%zz|é#top", "/q?select='a'&b=%zz|é"),
            ("/q?", "/q?"),
            ("/100%?a=b", "/100%25%3Fa=b"),
            ("/a\r\nHost: b", "/a%0D%0AHost:%20b"),
            ("//healthz/ready", "/ready"),
            ("///healthz", "///healthz"),
            ("https://elsewhere:1/ready?a", "/ready?a"),
            (":8080/ready", "/:8080/ready"),
        ] {
            assert_eq!(request_target(path), sent, "{path:?}");
        }
    }

    #[test]
    fn any_text_makes_a_target_that_can_be_sent() {
        let letters: Vec<_> = "a2F/%?#:@[] \"<>\\^`{|}é\n\x7f".chars().collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let text: String = (0..random.usize(..8)).filter_map(|_| random.choice(&letters)).collect();
            let target = request_target(&text);
            assert_eq!(target.parse::<http::uri::PathAndQuery>().unwrap().as_str(), target, "{text:?}");
        }
    }
}
