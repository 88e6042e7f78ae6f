import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.concurrent.Callable;
import org.apache.rocketmq.common.message.*;

/** What scenarios are written in. */
class Steps {
    static final int PATIENCE_MS = 30_000;

    /** Gives a time that lies strictly between what came before and what comes after. */
    static long pause() throws InterruptedException {
        Thread.sleep(5);
        long between = System.currentTimeMillis();
        Thread.sleep(5);
        return between;
    }

    static String offsetId(MessageExt message) {
        return ((MessageClientExt) message).getOffsetMsgId();
    }

    static Message message(String topic, String body) {
        return new Message(topic, body.getBytes(StandardCharsets.UTF_8));
    }

    static String body(Message message) {
        return new String(message.getBody(), StandardCharsets.UTF_8);
    }

    static List<String> bodies(List<MessageExt> messages) {
        return messages.stream().map(Steps::body).toList();
    }

    static List<String> sorted(List<MessageExt> messages) {
        return bodies(messages).stream().sorted().toList();
    }

    static void same(Object expected, Object actual) {
        check(Objects.equals(expected, actual), "expected " + expected + ", not " + actual);
    }

    static void check(boolean holds, String otherwise) {
        if (!holds) throw new AssertionError(otherwise);
    }

    /** Gives the text of the exception and its causes. */
    static String refusal(Callable<?> call) {
        try {
            call.call();
        } catch (Exception refused) {
            return refused + " " + refused.getCause();
        }
        throw new AssertionError("it was not refused");
    }

    /** For long, as a client that misses a moment tries again only after 20 or 30 seconds. */
    static void await(String what, Callable<Boolean> condition) throws Exception {
        Exception last = null;
        for (long end = System.currentTimeMillis() + 120_000; System.currentTimeMillis() < end; Thread.sleep(50)) {
            try {
                if (condition.call()) return;
            } catch (Exception notYet) {
                last = notYet;
            }
        }
        throw new AssertionError("waited in vain for " + what, last);
    }
}
