//! What the ranks tell each other outside the timing.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ucr::Job;

use crate::exit::{self, Code, Failure, Result};

/// Fails unless every rank has the same `agreement`.
pub fn agree(job: &Job, agreement: &str) -> Result<()> {
    let own = BuildHasherDefault::<DefaultHasher>::new().hash_one(agreement);
    let mut all = vec![0; job.size()];
    job.allgather(&[own], &mut all)?;
    let Some(other) = all.iter().position(|&digest| digest != own) else { return Ok(()) };
    let message = format!(
        "rank {other} runs another test, sizes, iterations, window, company, -c, -z, --vary or \
         --rounds"
    );
    Err(Failure::new(Code::Usage, message))
}

/// Every rank's text.
pub fn gather_texts(job: &Job, own: &str) -> Result<Vec<String>> {
    let mut lens = vec![0; job.size()];
    job.allgather(&[own.len()], &mut lens)?;
    let mut all = vec![0; lens.iter().sum()];
    if !all.is_empty() {
        job.allgatherv(own.as_bytes(), &mut all, &lens)?;
    }
    let mut rest = &all[..];
    let texts = lens.iter().filter_map(|&len| rest.split_off(..len));
    Ok(texts.map(|text| String::from_utf8_lossy(text).into_owned()).collect())
}

/// The first rank that has a complaint, and what that is.
pub fn first_complaint(job: &Job, own: Option<&str>) -> Result<Option<(usize, String)>> {
    let all = gather_texts(job, own.unwrap_or_default())?;
    Ok(all.into_iter().enumerate().find(|(_, complaint)| !complaint.is_empty()))
}

/// Prints the text that rank 0 has, and tells all ranks whether anybody still reads.
pub fn print(job: &Job, text: Option<String>) -> Result<bool> {
    let printed = text.map(|text| exit::print(&text)).transpose()?;
    let mut read = [u8::from(printed == Some(true))];
    job.broadcast(0, &mut read)?;
    Ok(read == [1])
}
