from chain.cli.command import command
from chain.io.files import check_writable
from chain.io.fst import write_fst
from chain.io.holders import INT_VECTOR
from chain.io.table import read_table
from chain.lm.phone_lm import PhoneLmOptions, estimate_phone_lm


@command(
    "chain-est-phone-lm",
    example="chain-est-phone-lm --num-extra-lm-states=2000 ark:phones.txt exp/chain/phone_lm.fst",
    ignored=["binary"],
)
def main(phones_rspecifier: str, phone_lm_out: str, *, opts: PhoneLmOptions) -> None:
    """Estimate the unsmoothed phone language model of the denominator graph, from ali-to-phones' output."""
    check_writable(phone_lm_out)
    entries = read_table(phones_rspecifier, INT_VECTOR, allow_duplicates=True)
    write_fst(phone_lm_out, estimate_phone_lm((phones for _, phones in entries), opts, phones_rspecifier))
