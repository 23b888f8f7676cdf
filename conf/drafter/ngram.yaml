name: ngram
