import java.util.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Each public method is a scenario. The clerk may write "inbox", and read "outbox" as the group "office". */
@SuppressWarnings("deprecation")
class Tenants extends Steps {
    private static final RPCHook CLERK = Target.signed("clerk-user", "clerk-secret");

    /** RocketMQ gets its users by request, and RSQLDB from its config file. */
    static void enrolClerk(Target to) throws Exception {
        to.admin.createUser(to.broker, "clerk-user", "clerk-secret", "Normal");
        to.admin.createAcl(to.broker, "User:clerk-user", List.of("Topic:inbox"), List.of("Pub"), null, "Allow");
        to.admin.createAcl(to.broker, "User:clerk-user", List.of("Topic:outbox", "Group:office"), List.of("Sub"), null, "Allow");
    }

    public static void onlyAKnownKeyAndItsSecretGetIn(Target to) throws Exception {
        String topic = to.topic("vault", 1);
        for (RPCHook hook : Arrays.asList(null, Target.signed("tester", "a guess"), Target.signed("nobody", "test-secret"))) {
            DefaultMQProducer producer = to.start(new DefaultMQProducer("strangers", hook));
            expectDenial(refusal(() -> producer.send(message(topic, "in"))));
            producer.shutdown();
        }
        same(0L, to.send(topic, 0, "first").getQueueOffset());
    }

    public static void rightsPerTopicAndGroup(Target to) throws Exception {
        MessageQueue inbox = to.send(to.topic("inbox", 1), 0, "in").getMessageQueue();
        MessageQueue outbox = to.send(to.topic("outbox", 1), 0, "out").getMessageQueue();
        DefaultMQProducer producer = to.start(new DefaultMQProducer("clerk-senders", CLERK));
        same(1L, producer.send(message("inbox", "mine")).getQueueOffset());
        expectDenial(refusal(() -> producer.send(message("outbox", "mine"))));
        producer.shutdown();

        DefaultMQPullConsumer office = to.aim(new DefaultMQPullConsumer("office", CLERK));
        DefaultMQPullConsumer board = to.aim(new DefaultMQPullConsumer("board", CLERK));
        office.start();
        board.start();
        await("the message", () -> bodies(office.pull(outbox, "*", 0, 9).getMsgFoundList()).equals(List.of("out")));
        expectDenial(refusal(() -> office.pull(inbox, "*", 0, 9)));
        expectDenial(refusal(() -> board.pull(outbox, "*", 0, 9)));
        office.shutdown();
        board.shutdown();

        DefaultMQAdminExt admin = to.aim(new DefaultMQAdminExt(CLERK, PATIENCE_MS));
        admin.start();
        expectDenial(refusal(() -> {
            admin.deleteTopicInBroker(Set.of(to.broker), "outbox");
            return null;
        }));
        admin.shutdown();
    }

    public static void namespacesKeepTopicsAndGroupsApart(Target to) throws Exception {
        for (String tenant : List.of("north", "south")) {
            to.topic(tenant + "%sales", 1);
            to.topic("%RETRY%" + tenant + "%books", 1);
            DefaultMQProducer producer = to.start(new DefaultMQProducer(tenant, "tills", Target.ROOT));
            same(0L, producer.send(message("sales", tenant)).getQueueOffset());
            producer.shutdown();
        }
        for (String tenant : List.of("north", "south")) {
            List<String> tries = new java.util.concurrent.CopyOnWriteArrayList<>();
            DefaultMQPushConsumer consumer = to.prepare(new DefaultMQPushConsumer(tenant, "books", Target.ROOT), "sales", "*");
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                tries.add(messages.get(0).getTopic() + " " + body(messages.get(0)));
                context.setDelayLevelWhenNextConsume(1);
                return tries.size() == 1 ? ConsumeConcurrentlyStatus.RECONSUME_LATER : ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
            consumer.start();
            await("a retry", () -> tries.size() == 2);
            consumer.shutdown();
            same(List.of("sales " + tenant, "sales " + tenant), tries);
        }
    }

    private static void expectDenial(String refusal) {
        check(refusal.contains("CODE: 16"), refusal);
    }
}
