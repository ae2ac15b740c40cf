"""Usual names of columns, as regular expressions over normalized headers.

Each pattern but those of `ROLE_HEADERS` matches one word of a header, or several consecutive words.
"""

import re

ID = r"id|uuid|guid|key|code|no|nr|ref|sku|zip|postcode"
KIND = r"destination|country|region|city|market|site|channel|device|category|type|department|genre|segment"
SEARCH = r"(search|srch|query|request|req|impression|serp|slate|list|ranking)(id)?|qid"
ITEM = r"(item|product|listing|doc|document|result|prop|offer|article|hit)s?(ids?)?|skus?|asin|isbn"
USER = (
    r"(user|visitor|customer|member|shopper|buyer|account|client|candidate|guest)_?(id|uuid|key)|"
    r"(user|visitor|shopper)$|uid"
)
SUPPLIER = r"seller|vendor|supplier|merchant|provider|host|employer|company|publisher|artist|author|store|brand"
POSITION = r"position|pos|slot|place|placement|shown|displayed"
RANK = r"rank|ranking|index|idx|order|row"
GRADE = r"grade[ds]?|labels?|relevan[ct]\w*|rel|judge?ments?|target"
OUTCOME = (
    r"click\w*|tap(ped|s)?|book(ed|ings?)?|purchas\w+|bought|buy|order(ed|s)?|sold$|sale$|cart|basket|"
    r"checkout|conver\w+|appl(y|ied|ications?)|view(ed)?|watch(ed)?|play(ed)?|liked?|saved?|contact(ed)?|"
    rf"opened|enquir\w+|inquir\w+|lead|install(ed)?|download(ed)?|enrol+ed|reserved|outcome|{GRADE}"
)
NEGATIVE_OUTCOME = r"return(ed)?|cancel+ed|refund(ed)?|disliked?|hid(den)?|dismiss(ed)?|skip(ped)?|bounced?"
ITEM_ATTRIBUTE = (
    r"promo\w*|sponsored|featured|brand(ed)?|stock|available|free|new|verified|premium|prime|remote|has|"
    r"instant|on_sale|before|previous(ly)?|past|prior|random"
)
RANDOMIZED = r"random\w*|rand|shuffled?|explor(e|ed|ation)"
HISTORICAL = r"hist\w*|previous|prev|past|prior|old|original|list|avg|average|mean|log|min|max"
SCORE = r"score|relevance|utility|bm25|similarity"
EARNINGS = "margin|commission|profit|fee|payout|bid|cpc|revenue|earnings?"
LOW_IS_BEST = "price|cost|distance|rent|delivery|eta"
HIGH_IS_BEST = "rating|stars?|starrating|reviews?|quality|salary"

IMPRESSION_TYPE = r"impressions?|^(imp|shown|displayed)$"
ROW_NUMBER = r"^(index_level_\d|unnamed_\d|row_?(id|num|number))$"

TYPE_HEADERS = ("type", "outcome_type", "event_type", "event_name", "event", "action")

_ITEM_ID = (
    r"(item|product|listing|doc|document|prop|offer|article|object)_?(ids?|key|code)|skus?|asin|isbn|item|product"
)
ROLE_HEADERS = {
    "search_id": (r"(search|srch|query|request|serp|slate|list|ranking|impression)_?(id|uuid|key)|qid",),
    "item_id": (_ITEM_ID,),
    "position": (rf"(\w+_)?({POSITION}|rank)",),
    "catalog_id": (_ITEM_ID, "id"),
    "user_id": (r"(user|customer|member|shopper|buyer|visitor|account|client)(_?(id|uuid|key))?|uid",),
    "timestamp": (r"(\w+_)?(timestamp|time|ts|datetime|at)", r"(\w+_)?date"),
    "value": (r"((line|order|item|net|gross|total)_)?(value|amount|revenue|total)(_[a-z]{3})?",),
}
"""For an outcome table or a catalog: whole headers that denote a role, in order of preference."""


def matches_words(pattern: str, name: str) -> bool:
    """Return whether one word of the normalized header `name`, or several consecutive words, match `pattern`."""
    return bool(re.search(rf"(^|_)({pattern})(_|$)", name))
