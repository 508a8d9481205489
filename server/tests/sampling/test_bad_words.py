"""Which tokens `bad_words` rules out. The integration tests compare whole answers with transformers."""

from lorax_server.sampling.bad_words import BadWords


def test_a_request_that_resumes_in_the_middle_of_a_word_may_not_finish_it():
    words = BadWords([[7], [1, 2, 3], [2, 4], [5, 1, 2, 6]], output=[1, 2])
    assert sorted(*words.banned()) == [3, 4, 7]
    words.follow([2])
    assert sorted(*words.banned()) == [4, 7]
    words.follow([1])
    assert list(map(sorted, words.banned(drafts=[2, 3]))) == [[7], [3, 4, 7], [7]]
