# @package _global_
scenario: {increment: 5}
